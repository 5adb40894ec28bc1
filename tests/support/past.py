"""Makes a store with chosen marks per sample, by importing files that are laid out as lm-eval's."""

import contextlib
import itertools
import json
import statistics

from evalsweep.orchestrator.exchange.importing import Importer

_dates = (f"2026-01-01T00-00-00.{number:06}" for number in itertools.count())


def write_results(folder, model, tasks, *, metric="acc", first=0, order=1, answer="it", config=None, **rest):
    """`tasks` gives each task's marks. Its documents are numbered from `first`, and `order=-1` lists them backwards."""
    folder.mkdir(parents=True, exist_ok=True)
    date, results = next(_dates), {}
    for task, marks in tasks.items():
        stderr = statistics.stdev(marks) / len(marks) ** 0.5
        results[task] = {f"{metric},none": statistics.fmean(marks), f"{metric}_stderr,none": stderr}
        with (folder / f"samples_{task}_{date}.jsonl").open("w") as lines:
            for place, (doc, mark) in enumerate(list(enumerate(marks, first))[::order]):
                row = {"doc_id": place, "doc": {"n": doc}, "target": "right", "filter": "none", "metrics": [metric]}
                row |= {"arguments": {"gen_args_0": {"arg_0": f"Question {doc}?", "arg_1": {}}}, metric: mark}
                lines.write(json.dumps(row | {"resps": [[f"{answer} {mark}"]], "filtered_resps": [answer]}) + "\n")
    content = {"results": results, "configs": {task: {"task": task} for task in tasks}}
    content["n-samples"] = {task: {"original": len(marks), "effective": len(marks)} for task, marks in tasks.items()}
    content["config"] = {"model": "hf", "model_args": f"pretrained={model}"} | (config or {})
    (path := folder / f"results_{date}.json").write_text(json.dumps(content | rest))
    return path


def remember(user, model, tasks, *, tags=(), **settings):
    take(user, write_results(user.folder / "past", model, tasks, **settings), tags=tags)


def take(user, path, *, tags=()):
    faults = []
    with contextlib.closing(Importer(user.store, None, tags, faults.append, print)) as importer:
        importer.take([path])
    assert not faults


def marks(right, wrong):
    return [1] * right + [0] * wrong
