"""Evaluates checkpoints as a trainer hands them in, with a run that stays up in a process of its own.

Start at `client.py`, which has `Session`. It and `callback.py` run in the trainer's process, where `securing.py` links
each checkpoint's files. `__main__.py` is the other process: an ordinary run, to which `reception.py` gives its jobs.
"""
