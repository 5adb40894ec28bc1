"""Speaks to inference servers over HTTP."""
