"""Decides which samples of which checkpoints are wanted next, from the marks so far. It has no Ray, clock or I/O.

Start at `policy.py`. `race.py` and `bisect.py` are the two policies, and `evidence.py` is their test. `rounds.py` turns
what a policy needs into visits to checkpoints, whose size follows from what a load costs. A plain sweep has no policy,
and wants everything.
"""
