"""Finds the checkpoints that a sweep names, on disk, in a bucket or on the hub, and the files that each one loads.

Start at `discovery.py`, which turns a path, glob or hub id into `Checkpoint`s: `searching.py` finds them, and
`naming.py` gives each its model and step. `picking.py` chooses among them by step, and `layout.py` lists one
checkpoint's files, from which its fingerprint is made. `locations.py` lets all of these treat a bucket as a disk.
Nothing here loads weights.
"""
