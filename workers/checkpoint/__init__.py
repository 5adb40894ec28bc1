"""Reads one checkpoint's files, on whichever node has them.

Start at `files.py`, which locates, hashes and links them. `weights.py` checks that the weight files are whole, and
`config.py` and `positions.py` read the model's config. `heads.py` fetches only the header of a remote file.
Finding checkpoints is left to `orchestrator/checkpoints/`.
"""
