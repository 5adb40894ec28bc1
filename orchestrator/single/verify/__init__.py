"""Checks one engine against plain transformers, on the machine that will run the sweep.

Start at `verification.py`. It has the engine answer the requests of `workload.py` (`engine_side.py`), then has
transformers answer them (`reference.py`), each in a process of its own, and compares the two (`checks.py`).
"""
