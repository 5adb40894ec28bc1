"""Queries and the report, on a made-up store of 1,000 checkpoints by 100 tasks, and on a tenth of it."""

import contextlib
import random
import shutil
import statistics
import time

from timing import EVALSWEEP, timed

from evalsweep.orchestrator.store import results, runs, sealed, shards
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.records import Record
from evalsweep.tasks.keys import digest
from evalsweep.tasks.requests import Request, Response
from evalsweep.tasks.samples import Sample, freeze
from evalsweep.tasks.scores import Score

TASKS, MODELS, SAMPLES = 100, 4, 200
QUERIES = {
    "one checkpoint": ("scores", "-c", "model-1@1000"),
    "one model on one task": ("scores", "-m", "model-1", "-t", "task_7"),
    "one task": ("scores", "-t", "task_7"),
    "a glob and a range": ("scores", "-m", "model-1", "-t", "task_1*", "--steps", "1000:2000"),
}
CURVES = {
    "a smooth metric's curve": ("-t", "task_7", "--metric", "answer_bpb"),
    "the curve of a suite of 3 tasks": ("-t", "core"),
}
OTHERS = {
    "compare --along": ("compare", "model-1", "model-2", "--along", "step", "-t", "task_7"),
    "changes": ("changes", "-m", "model-1", "-t", "task_7"),
    "noise": ("noise", "-m", "model-1", "-t", "task_7"),
    "compare": ("compare", "model-1@1000", "--against", "previous"),
    "best": ("best", "-m", "model-1", "-t", "task_7"),
}
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def fill(store, count):
    """Results share a few sealed files, since a query's cost does not depend on how many there are."""
    chance = random.Random(0)
    samples = [
        Sample(n, freeze({"n": n}), freeze(0), tuple(Request("loglikelihood", f"Question {n}?", text) for text in "AB"))
        for n in range(SAMPLES)
    ]
    task = {"definition": "", "data": None, "prompting": None, "total": SAMPLES, "members": []}
    task["shards"] = shards.write(store, ((sample, sample.request_keys(), [1, 1]) for sample in samples))
    files = []
    for number in range(50):
        right = [int(chance.random() < 0.3 + number / 100) for _ in samples]
        value, stderr = statistics.fmean(right), statistics.stdev(right) / SAMPLES**0.5
        scores = [Score(name, "none", value, stderr, SAMPLES, True) for name in ("acc", "acc_norm")]
        name = f"results/00/{number}.parquet"
        marks = [{"none": {"metrics": {"acc": mark, "acc_norm": mark}, "filtered": ["yes"]}} for mark in right]
        responses = [[Response("", logprob=mark - 2 - chance.random()), Response("", logprob=-2)] for mark in right]
        sealed.write(store, Record(name, {}, {}, {}, task, scores, name), responses, marks)
        files.append((name, scores))
    with contextlib.closing(Database(store, create=True)) as database:
        database.rows("PRAGMA synchronous = OFF")
        run = runs.start(database, {}, {}, {}, forced=False)
        for number in range(count):
            model, step = f"model-{number % MODELS}", 100 * (number // MODELS)
            result = {"model": model, "checkpoint": f"step_{step}", "step": step, "path": f"/runs/{model}/step_{step}"}
            result |= {"fingerprint": digest(number), "engine_key": "0", "options": {}, "finished_at": time.time()}
            for name in (f"task_{n}" for n in range(TASKS)):
                file, scores = files[40 * number // count + chance.randrange(10)]
                keys = {"task": name, "task_hash": digest(name), "variant": digest(name)}
                record = Record(f"{number}-{name}", result | keys, {}, {"engine": "vllm"}, task, scores, file)
                results.add(database, record, run)
        runs.update(database, run, state="complete")


def open_report(file):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS).new_page(offline=True)
        started = time.perf_counter()
        page.goto(file.as_uri())
        page.wait_for_selector(".main-svg")
        drawn = time.perf_counter()
        page.fill("#search", "task_77")
        page.wait_for_selector(".card:has-text('task_77') .main-svg")
        print(f"  Chromium: first curves in {drawn - started:.1f} s; a search in {time.perf_counter() - drawn:.1f} s")


def queries(folder):
    for count in (100, 1000):
        fill((subfolder := folder / str(count)) / ".evalsweep", count)
        print(f"{count:,} checkpoints on {TASKS} tasks")
        for name, words in QUERIES.items():
            pairs = [[timed([EVALSWEEP, *line], subfolder).seconds for line in (["--help"], words)] for _ in range(7)]
            bare, query = map(statistics.median, zip(*pairs, strict=True))
            print(f"  scores of {name}: {query:.2f} s; --help: {bare:.2f} s; {query / bare:.1f} times")
        timed([EVALSWEEP, "suite", "core", "-t", "task_7,task_8,task_9"], subfolder)
        for name, flags in CURVES.items():
            lines = [EVALSWEEP, *QUERIES["one task"]], [EVALSWEEP, "scores", *flags]
            first = timed(lines[1], subfolder).seconds
            pairs = [[timed(line, subfolder).seconds for line in lines] for _ in range(7)]
            plain, query = map(statistics.median, zip(*pairs, strict=True))
            print(f"  {name}: {first:.1f} s at first; then {query:.2f} s, {query / plain:.1f} times one task's curve")
        for name, words in (OTHERS | {"report": ("report",)}).items():
            print(f"  {name}: {timed([EVALSWEEP, *words], subfolder).seconds:.1f} s", flush=True)
        print(f"  the report has {(subfolder / 'report.html').stat().st_size / 1e6:.1f} MB")
        if shutil.which("chromium"):
            open_report(subfolder / "report.html")
