"""Renders and scores tasks through lm-evaluation-harness. No other package knows its task classes.

`index` and `configs` read its YAML files without importing it. Start at `render`, which has it write a task's prompts,
and then read `scoring`, which has it mark the responses. Both run in a forked process, since task code changes globals.
"""
