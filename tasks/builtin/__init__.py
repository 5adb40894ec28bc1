"""Defines our own tasks in lm-eval's format: GPQA, AIME, MATH-500, and the two kinds of question file.

Start at a YAML file, such as `math500.yaml`, and follow its `include`. If a change to a module here alters a prompt or
a mark, raise its number in `tasks/revisions.py`. Users' YAML names these files and functions, so their names stay.
"""
