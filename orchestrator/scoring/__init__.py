"""Turns stored responses into results.

Start at `recorder.py`, which has each answered task scored by `scorer.py` in the task process, and commits its result.
`rescoring.py` does the same for responses of earlier runs.
"""
