"""Has a run's jobs computed: sends the workers what the scheduler decides, and saves what they send back.

Start at `loop.py`, which calls `stages.py` for each step of a job. `jobs.py` holds each job's state, and `workers.py`
what each worker has loaded. `losses.py` deals with a worker that is lost, and has its requests sent again.
"""
