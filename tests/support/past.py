"""Makes a store with chosen marks per sample, by importing files that are laid out as lm-eval's."""

import contextlib
import itertools
import json
import statistics

import numpy as np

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


CHOICES = (" a", " bé", " c c", " dd")


def remember_choices(user, model, tasks, **settings):
    """`tasks` gives each task's log-likelihoods, a row for each document. Document `n` has the right choice `n % 4`."""
    right = {
        task: [int(max(range(4), key=row.__getitem__) == doc % 4) for doc, row in enumerate(rows)]
        for task, rows in tasks.items()
    }
    path = write_results(user.folder / "past", model, right, **settings)
    for task, rows in tasks.items():
        file = path.with_name(f"samples_{task}_{path.stem.removeprefix('results_')}.jsonl")
        samples = [json.loads(line) for line in file.read_text().splitlines()]
        for doc, (sample, row) in enumerate(zip(samples, rows, strict=True)):
            asked = {f"gen_args_{n}": {"arg_0": f"Question {doc}?", "arg_1": text} for n, text in enumerate(CHOICES)}
            sample |= {"arguments": asked, "target": str(doc % 4), "resps": [[[float(one), False]] for one in row]}
            sample["doc"] |= {"level": doc % 3, "meta": {"half": "low" if doc < len(rows) / 2 else "high"}}
        file.write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    take(user, path)


def likelihoods(skill, count=120, seed=0, noise=0.05):
    """Documents differ much in how hard they are, and a checkpoint adds its `skill` and a little noise of its own."""
    rows = np.random.default_rng(count).normal(-12, 2, (count, 4))
    rows[np.arange(count), np.arange(count) % 4] += skill
    return rows + np.random.default_rng(seed).normal(0, noise, rows.shape)
