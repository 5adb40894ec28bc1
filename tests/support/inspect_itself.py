"""Runs tasks with Inspect alone, on its own `hf` provider, and prints each sample's messages and scores as JSON.

python inspect_itself.py DATA_DIR '[{"task": ..., "model": ..., ...}]'
"""

import json
import sys
import tempfile
from pathlib import Path

import inspect_ai
from inspect_ai.model import get_model

from evalsweep.tasks.harness.data import redirect


def local(folder):
    """Inspect picks its parser of tool calls by the model's name."""
    return get_model("hf/qwen-instruct", model_path=folder, do_sample=False, dtype="float32", memoize=False)


def evaluate(task, model, judge=None, **settings):
    roles = {"grader": local(judge)} if judge else None
    (log,) = inspect_ai.eval(task, local(model), model_roles=roles, display="none", ctl_server=False, **settings)
    assert log.status == "success", log.error
    places = {name: place for place, name in enumerate(log.eval.dataset.sample_ids)}
    samples = [
        {
            "messages": [[message.role, message.text] for message in sample.messages],
            "scores": {name: score.value for name, score in sample.scores.items()},
        }
        for sample in sorted(log.samples, key=lambda sample: places[sample.id])
    ]
    return {"samples": samples, "metrics": {name: one.value for name, one in log.results.scores[0].metrics.items()}}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        redirect(Path(sys.argv[1]), Path(scratch), watch_files=False)
        print(json.dumps([evaluate(**run, log_dir=scratch) for run in json.loads(sys.argv[2])]))
