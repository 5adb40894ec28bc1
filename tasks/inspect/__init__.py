"""Holds all that knows Inspect, the second library of tasks.

`index.py` finds a task by its name without importing Inspect. `task.py` has Inspect itself run it, as a dialogue, with
`provider.py` in the place of every model. `results.py` reads the scores from Inspect's log.
"""
