"""Starts our own processes, and sees to it that none outlives its run. Start at `child.py`."""
