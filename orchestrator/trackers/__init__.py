"""Sends scores to experiment trackers: TensorBoard, Weights & Biases and MLflow.

Start at `feeding.py`, which queues scores for each tracker. `clients.py` has the trackers' own calls, which run in
child processes, and `publisher.py` is what a running sweep uses.
"""
