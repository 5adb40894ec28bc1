"""A 5-shot MMLU of full size: lm-eval's own 57 tasks, on 14,042 made-up questions. The scripted engine answers."""

import json
import random
import shutil
import sys
import time
from collections import defaultdict
from pathlib import Path

import release
from overhead import write_checkpoints
from timing import timed

from evalsweep.tasks.catalog import Catalog

QUESTIONS = 14_042
WORDS = (
    "the of a which in is following to and that for by an best most with its when energy market court cell function "
    "theory value pressure state number law group between describes increase patient company result evidence system"
)
SWEEP = ("-c", "run", "-t", "mmlu", "--fewshot", 5, "--data-dir", "data", "--engine", "scripted", "--json")


def write_data(folder):
    """As in the real one, a few subjects have many more questions than the rest, and longer ones."""
    rng, words = random.Random(0), WORDS.split()
    subjects = [task.config["dataset_name"] for task in Catalog([]).resolve("mmlu")[0].tasks()]
    sizes = [1000 if place % 14 == 0 else 100 + place * 37 % 150 for place in range(len(subjects))]
    sizes[0] += QUESTIONS - sum(sizes)

    def phrase(length):
        return " ".join(rng.choices(words, k=rng.randint(length // 2, length * 3 // 2)))

    for subject, size in zip(subjects, sizes, strict=True):
        (splits := folder / "data" / "cais" / "mmlu" / subject).mkdir(parents=True)
        for split, count in (("dev", 5), ("test", size)):
            rows = (
                {"question": f"{phrase(60 if size > 500 else 30)}?", "choices": [phrase(7) for _ in range(4)]}
                | {"subject": subject, "answer": rng.randrange(4)}
                for _ in range(count)
            )
            (splits / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def preparing(folder):
    """Neither side loads weights. Fails unless both have the same prompts."""
    import pyarrow.parquet as pq
    from huggingface_hub import snapshot_download

    write_data(folder)
    wanted = {"allow_patterns": ["*.json", "*.txt", "*.safetensors"], "ignore_patterns": ["*/*"]}
    shutil.copytree(snapshot_download("HuggingFaceTB/SmolLM2-135M", **wanted), folder / "run")
    theirs = timed([sys.executable, Path(__file__).with_name("lm_eval_requests.py"), "data", "run", "mmlu", 5], folder)
    print(f"lm-eval builds and tokenises it: {theirs.seconds:.1f} s", flush=True)
    for version in (release.CURRENT, release.unpack(folder)):
        ours = timed([*version.command, "prepare", *SWEEP, "--store", version.name], folder, version.env)
        tables = map(pq.read_table, (folder / version.name).glob("shards/*/*"))
        prompts = {prompt for table in tables for prompt in table["prompt"].to_pylist()}
        if prompts != set(json.loads(theirs.stdout)):
            sys.exit("The prompts differ.")
        ratio = theirs.seconds / ours.seconds
        print(f"{version.name}: {ours.seconds:.1f} s, {ratio:.2f} times faster; {len(prompts):,} prompts agree")


def many_results(folder):
    """With two questions a subject, nearly all the time is evalsweep's own."""
    write_data(folder)
    write_checkpoints(folder, 20, max_position_embeddings=8192)
    runs = []
    for version in (release.CURRENT, release.unpack(folder)):
        run = timed([*version.command, "run", *SWEEP, "--limit", 2, "--store", version.name], folder, version.env)
        files = sum(path.is_file() for path in (folder / version.name / "results").rglob("*"))
        print(f"{version.name}: {run.seconds:.1f} s, with {files:,} files of results", flush=True)
        runs.append(run)
    ours, theirs = ([(row["step"], row["task"], row["value"]) for row in run.outcome["scores"]] for run in runs)
    if ours != theirs:
        sys.exit("The scores differ.")
    print(f"{runs[1].seconds / runs[0].seconds:.2f} times faster; {len(ours):,} scores agree")


def supply(folder, workers=16, checkpoints=4, delay=0.005):
    """A worker's share is of the time from its first answer to the sweep's last, so its swaps count against it."""
    write_data(folder)
    write_checkpoints(folder, checkpoints, max_position_embeddings=8192)
    for version in (release.CURRENT, release.unpack(folder)):
        command, trace = [*version.command, "run", *SWEEP, "--store", version.name], folder / f"{version.name}.trace"
        timed([*command, "--dry-run"], folder, version.env)
        command += ["--workers", workers, "--engine-arg", f"delay={delay}", "--engine-arg", f"trace={trace}"]
        started, run = time.time(), timed(command, folder, version.env)
        answered = defaultdict(list)
        for line in map(json.loads, trace.read_text().splitlines()):
            answered[line["pid"]].append(line["time"])
        end = max(times[-1] for times in answered.values())
        spans = [end - times[0] for times in answered.values()]
        shares = [len(times) * delay / span for times, span in zip(answered.values(), spans, strict=True)]
        print(
            f"{version.name}: the last answer after {end - started:.0f} s; {len(shares)} workers computed for "
            f"{run.outcome['seconds']['computing'] / sum(spans):.1%} of the time by their engines' clocks, and for "
            f"{min(shares):.1%} to {max(shares):.1%} each at exactly {delay * 1000:g} ms a request",
            flush=True,
        )
