"""Answers questions from a store. It changes no result, and writes only what saves the next query time.

Start at `store.py`, the public `Store`, whose methods match the query commands. Every query gets its rows from
`scores.py`, which adds smooth metrics (`smooth.py`, `choices.py`), suites (`averages.py`), intervals and axes to what
is stored. `series.py` groups and names the rows. A comparison (`compare.py`, `along.py`, `best.py`, `changes.py`) finds
the results that belong together (`matching.py`), pairs their samples (`marks.py`, `pairing.py`) and tests the
difference (`inference.py`).
"""
