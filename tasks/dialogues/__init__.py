"""Holds the tasks whose requests follow from earlier answers: conversations, judged files and Inspect's tasks.

Such a task is a *dialogue*: code that asks the model, a judge or a baseline, and waits for each reply. It knows nothing
of engines or of the store. Start at `protocol.py`. `sources.py` finds a task's code, and `file_task.py` is an example.
"""
