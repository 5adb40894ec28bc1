"""Finds the checkpoints that a sweep names, on disk or on the hub, and the files that each one loads.

Start at `discovery.py`, which turns a path, glob or hub id into named `Checkpoint`s. `picking.py` chooses among them by
step, and `layout.py` lists one checkpoint's files, from which its fingerprint is made. Nothing here loads weights.
"""
