"""Says what a model is asked, and scores what it answers. It knows nothing of engines, clusters or the store.

Start at `requests`, whose types every other package uses, and at `catalog`, which turns a name into a task. Tasks come
from lm-eval (`harness`), from a user's file (`questions`), or from our own definitions (`builtin`).
"""
