"""What a session costs its trainer, and how soon a warm one has a checkpoint's scores."""

import shutil
import statistics
import sys
import time

from against_lm_eval import DATA, ENGINES, blend

from evalsweep import Session, Sweep, run

CHECKPOINTS = 6
SUBMIT_TARGET, WARM_TARGET = 0.05, 1.5


def warm(folder):
    """Each checkpoint is written just before it is submitted, and deleted just after. The first one warms it up."""
    checkpoints = blend(folder, CHECKPOINTS)
    for engine in ENGINES:
        settings = {"tasks": ["arc_easy"], "limit": 25, "data_dir": DATA, "engine": engine}
        settings["engine_args"] = {"dtype": "float32"}
        blocked, outcomes, waits = [], [], []
        with Session(Sweep(**settings), folder / f"store-{engine}") as session:
            for step, checkpoint in enumerate(checkpoints):
                saved = shutil.copytree(checkpoint, folder / "trained" / f"checkpoint-{step}")
                started = time.perf_counter()
                future = session.submit(saved)
                blocked.append(time.perf_counter() - started)
                shutil.rmtree(saved)
                outcomes.append(future.result())
                waits.append(time.perf_counter() - started)
        started = time.perf_counter()
        cold = run(Sweep(checkpoints=checkpoints[-1], **settings), store=folder / f"cold-{engine}")
        cold_seconds = time.perf_counter() - started
        if [row["value"] for row in cold.scores] != [row["value"] for row in outcomes[-1].scores]:
            sys.exit("The session's scores differ from those of a run.")
        own = [outcome.seconds["loading"] + outcome.seconds["computing"] for outcome in outcomes]
        ratios = [wait / seconds for wait, seconds in zip(waits[1:], own[1:], strict=True)]
        hashing = statistics.median(outcome.seconds["hashing"] for outcome in outcomes[1:])
        print(
            f"on {engine}: submit blocks for {1000 * statistics.median(blocked):.1f} ms, and at most "
            f"{1000 * max(blocked):.1f} (target: under {1000 * SUBMIT_TARGET:.0f}).\n"
            f"Warm, scores take {statistics.median(waits[1:]):.2f} s, where the engine loads and computes for "
            f"{statistics.median(own[1:]):.2f} s: {statistics.median(ratios):.2f} times, and at most {max(ratios):.2f} "
            f"(target: at most {WARM_TARGET}). Hashing takes {hashing:.2f} s of that.\n"
            f"The first checkpoint takes {waits[0]:.0f} s, and a call of run() {cold_seconds:.0f} s.",
            flush=True,
        )
