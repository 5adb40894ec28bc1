"""`race` and `bisect` beside a full sweep: on a simulated clock, and on real checkpoints."""

import json
import sys

import numpy as np
from against_lm_eval import DATA, ENGINES
from timing import EVALSWEEP, ROOT, timed

from evalsweep.orchestrator.policies.bisect import Bisection
from evalsweep.orchestrator.policies.race import Race

sys.path.append(str(ROOT / "tests"))
from support import races, tiny

MMLU = 14_042
CASES = (("vllm", 500), ("hf", 2376), ("hf", 500))
"""In the last, a checkpoint loads for about as long as it computes, so a race can save nothing."""


def simulated(_):
    """The real policies and rounds play made-up or recorded marks. A sample takes `sample` seconds, a load `load`."""
    random, crux = np.random.default_rng(0), races.cruxeval(DATA)

    def rising():
        return races.training_run(0.65 - 0.35 * np.exp(-np.arange(30) / 10), MMLU, random)

    def plateau():
        return races.training_run([0.6] * 30, MMLU, random, flips=0.15)

    for name, draw, margin, trials, settings in (
        ("CRUXEval", lambda: crux, 0.01, 100, {"load": 1, "sample": 0.05}),
        ("a rising run", rising, 0.005, 30, {"load": 1, "sample": 0.004}),
        ("a plateau", plateau, 0.005, 5, {"load": 217, "sample": 0.004}),
        ("a plateau", plateau, 0.005, 5, {"load": 217, "sample": 1}),
        ("a plateau", plateau, 0.005, 5, {"load": 217, "sample": 1, "workers": 8}),
    ):
        played, errors = [], 0
        for _ in range(trials):
            marks = races.shuffled(draw(), random)
            played.append(races.play(race := Race(marks.shape[1], margin, 0.05), marks, **settings))
            errors += marks[race.winner].mean() < marks.mean(axis=1).max() - margin
        print(f"race on {name}, {settings}: {describe(played, len(marks))}; {errors} of {trials} wrong", flush=True)
    for size in (1319, MMLU):
        played, found = [], 0
        for step in random.integers(1, 32, 200):
            marks = races.shuffled(races.training_run(0.6 - 0.05 * (np.arange(32) >= step), size, random), random)
            played.append(races.play(bisection := Bisection(size, 0.01, 0.05, knows_good=False), marks, sample=0.05))
            found += [drop.after for drop in bisection.drops] == [step]
        price = 32 * np.mean([one.share for one in played])
        print(f"bisect on {size:,} samples: found {found} of 200, for {price:.2f} evaluations; {describe(played, 32)}")


def describe(played, checkpoints):
    times = [one.seconds / one.full_seconds for one in played]
    return (
        f"{np.mean([one.share for one in played]):.1%} of the requests, "
        f"{np.mean([one.loads for one in played]):.0f} loads against {checkpoints}, "
        f"{np.mean(times):.2f} of the time (at most {max(times):.2f})"
    )


def train(folder):
    """Trains a tiny Llama from scratch on ARC's training questions, and keeps eight checkpoints."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

    start = tiny.build_model(folder / "start", initializer_range=0.02)
    tokenizer = AutoTokenizer.from_pretrained(start, pad_token="</s>")
    files = sorted((DATA / "allenai" / "ai2_arc").glob("*/[tv][ra]*.jsonl"))
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    answers = (row["choices"]["text"][row["choices"]["label"].index(row["answerKey"])] for row in rows)
    text = "".join(
        f"Question: {row['question']}\nAnswer: {answer}\n\n" for row, answer in zip(rows, answers, strict=True)
    )
    ids = tokenizer(text)["input_ids"]
    data = [dict.fromkeys(("input_ids", "labels"), ids[at : at + 128]) for at in range(0, len(ids) - 128, 128)]
    settings = {"max_steps": 160, "save_steps": 20, "learning_rate": 3e-3, "save_only_model": True, "use_cpu": True}
    arguments = TrainingArguments(folder / "run", report_to=[], disable_tqdm=True, **settings)
    model = AutoModelForCausalLM.from_pretrained(start)
    Trainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()


def real(folder):
    """Each side is a whole process, on an empty store of its own. It fails unless the race has the sweep's winner."""
    train(folder)
    for engine, limit in (case for case in CASES if case[0] in ENGINES):
        store = f"{engine}-{limit}"
        sweep = ("-c", "run", "-t", "arc_easy", "--limit", limit, "--data-dir", DATA, "--engine", engine, "--json")
        race = timed([EVALSWEEP, "race", *sweep, "--metric", "answer_bpb", "--store", f"race-{store}"], folder)
        full = timed([EVALSWEEP, "run", *sweep, "--store", store], folder)
        best = timed([EVALSWEEP, "best", "--metric", "answer_bpb", "--store", store, "--format", "json"], folder)
        if (winner := best.outcome[0]["name"]) not in (race.outcome["best"], *race.outcome["tied"]):
            sys.exit(f"The race has {race.outcome['best']}, and the full sweep {winner}.")
        loads, computed = sum(race.outcome["engines"].values()), race.outcome["requests"]["computed"]
        print(
            f"on {engine}, {limit} samples: {race.outcome['best']}, and by the sweep {winner}; "
            f"{computed / full.outcome['requests']['computed']:.0%} of the requests, {loads} loads against 8, "
            f"{race.seconds:.0f} s against {full.seconds:.0f} s",
            flush=True,
        )
