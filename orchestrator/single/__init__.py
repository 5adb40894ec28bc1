"""Tries one checkpoint on one engine, without Ray: for a look at an answer, or to time it."""
