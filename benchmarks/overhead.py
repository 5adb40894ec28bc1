"""What evalsweep itself costs, with the tests' instant scripted engine on real Ray and SQLite."""

import json
import shutil
import statistics
import sys
import time

import release
from timing import ROOT, timed

SWEEP = ("run", "-c", "run", "-t", "bench_*", "--include-path", "tasks", "--engine", "scripted", "--json")


def write_checkpoints(folder, count, **settings):
    sys.path.append(str(ROOT / "tests"))
    from support import tiny

    first = tiny.build_model(folder / "run" / "step_0", **settings)
    for step in range(1, count):
        tiny.copy(first, folder / "run" / f"step_{step}", change=step)
    return first


def write_task(folder, name, prompts, choices):
    (folder / "tasks").mkdir(exist_ok=True)
    with (folder / "tasks" / f"{name}.jsonl").open("w") as rows:
        rows.writelines(json.dumps({"prompt": prompt, "right": 0}) + "\n" for prompt in prompts)
    config = {
        "task": f"bench_{name}",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": f"{name}.jsonl"}},
    }
    config |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    config |= {"doc_to_text": "prompt", "doc_to_target": "right", "doc_to_choice": list(choices)}
    (folder / "tasks" / f"{name}.yaml").write_text(json.dumps(config))


def sweep(version, folder, *flags, **settings):
    return timed(
        [*version.command, *SWEEP, "--store", f"{version.name}-store", *flags], folder, version.env, **settings
    )


def rerun(folder):
    write_checkpoints(folder, 100)
    for task in range(10):
        write_task(folder, str(task), (f"Question {task}.{n}:" for n in range(5)), "ABCD")
    time.sleep(2)  # Digests of newer files are not remembered.
    for version in (release.CURRENT, release.unpack(folder)):
        first = sweep(version, folder)
        pairs = [(timed([*version.command, "--help"], folder, version.env), sweep(version, folder)) for _ in range(9)]
        assert all(again.outcome["requests"]["computed"] == 0 for _, again in pairs)
        bare, again = (statistics.median(pair[place].seconds for pair in pairs) for place in (0, 1))
        print(
            f"{version.name}: first run {first.seconds:.0f} s; rerun {again:.2f} s; --help {bare:.2f} s; "
            f"{again / bare:.1f} times",
            flush=True,
        )


def measure(version, folder):
    """Tasks are prepared first, which happens once. Returns the driver's CPU time for each request."""
    preparing = sweep(version, folder, "--dry-run", with_children=True)
    run = sweep(version, folder)
    count = run.outcome["requests"]["computed"]
    print(
        f"{version.name}, {count:,} requests: {run.seconds:.1f} s with Ray's start and scoring. "
        f"The driver: {run.cpu_seconds / count * 1e6:.1f} microseconds each, peak {run.peak_bytes / 1e6:,.0f} MB. "
        f"Preparing: {preparing.seconds:.0f} s, peak {preparing.largest_bytes / 1e6:,.0f} MB",
        flush=True,
    )
    return run.cpu_seconds / count


def throughput(folder):
    """A million requests of one checkpoint, and then the same for each of ten."""
    write_checkpoints(folder, 1)
    write_task(folder, "many", (f"Question {n}:" for n in range(250_000)), "ABCD")
    ours, theirs = (measure(version, folder) for version in (release.CURRENT, release.unpack(folder)))
    print(f"the driver takes 1/{theirs / ours:.1f} of the release's time for a request", flush=True)
    shutil.rmtree(folder / "run")
    write_checkpoints(folder, 11)  # The first has its result already.
    measure(release.CURRENT, folder)


def long_prompts(folder):
    """A token is 100 bytes here, so that preparing takes minutes. Real tokens would fill a worker's supply sooner."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    checkpoint = write_checkpoints(folder, 1, max_position_embeddings=8192)
    core = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "word": 2}, unk_token="word"))
    core.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(" ")
    PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>").save_pretrained(checkpoint)
    write_task(folder, "long", (f"{n:099} " * 5000 for n in range(5000)), "A")
    for version in (release.CURRENT, release.unpack(folder)):
        measure(version, folder)
