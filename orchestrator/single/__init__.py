"""Runs one checkpoint on one engine, without Ray, for the commands `generate`, `speed` and `verify`.

Start at `process.py`, which holds the engine in a child process. `calls.py` has what runs in there, and `speed.py` and
`verify/` build on the two.
"""
