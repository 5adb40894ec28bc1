"""Says what a user wants evaluated: the checkpoints, the tasks and their settings.

Start at `spec`, whose `Sweep` checks every setting. `sweep_file` reads settings from YAML and flags,
and `lm_eval_line` makes a sweep from lm-eval's command line.
"""
