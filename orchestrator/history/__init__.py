"""Answers questions from a store, and never writes to it.

Start at `store.py`, the public `Store`, whose methods match the query commands. `series.py` groups and names rows. A
comparison (`compare.py`, `best.py`) finds the results that belong together (`matching.py`), pairs their samples
(`marks.py`, `pairing.py`) and tests the difference (`inference.py`).
"""
