"""Looks after the machine and the store.

`doctor.py` checks both, `rebuild.py` restores a lost database from the results' files, and `garbage.py` frees what a
store can spare. Each can be read alone.
"""
