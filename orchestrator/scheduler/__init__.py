"""Decides which worker does what next. It has no Ray, no clock and no I/O: the driver tells it what has happened.

Start at `scheduler.py`. `recovery.py` decides what is to blame when an engine is lost, and `suspects.py` finds a
request that crashes every engine.
"""
