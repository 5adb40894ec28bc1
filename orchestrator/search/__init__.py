"""Runs a sweep under a policy, to find its best checkpoint or the one that broke.

Start at `run.py`. `verdicts.py` says what a policy has found, `broken.py` gathers the samples that broke, and
`picture.py` draws the search while it runs. The statistics are in `policies/`, which `driver/steering.py` carries out.
"""
