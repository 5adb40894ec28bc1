"""Brings in checkpoints while the first ones already run, for `--watch`, `--stage` and `--convert`.

Start at `intake.py`, whose thread hands the driver one job after another.
"""
