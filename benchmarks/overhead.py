"""What evalsweep itself costs, with the tests' instant scripted engine on real Ray and SQLite."""

import json
import statistics
import sys
import time

from timing import EVALSWEEP, ROOT, timed

ENV = {"PYTHONPATH": str(ROOT / "tests" / "support" / "plugins")}
RUN = (EVALSWEEP, "run", "-c", "run", "-t", "bench_*", "--include-path", "tasks", "--engine", "scripted", "--json")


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


def rerun(folder):
    write_checkpoints(folder, 100)
    for task in range(10):
        write_task(folder, str(task), (f"Question {task}.{n}:" for n in range(5)), "ABCD")
    time.sleep(2)  # Digests of newer files are not remembered.
    print(f"first run of 100 checkpoints on 10 tasks: {timed(RUN, folder, ENV).seconds:.0f} s")
    pairs = [(timed([EVALSWEEP, "--help"], folder), timed(RUN, folder, ENV)) for _ in range(7)]
    assert all(again.outcome["requests"]["computed"] == 0 for _, again in pairs)
    bare, again = (statistics.median(pair[place].seconds for pair in pairs) for place in (0, 1))
    print(f"rerun: {again:.2f} s; --help: {bare:.2f} s; {again / bare:.1f} times")


def measure(folder):
    """Tasks are prepared first, which is lm-eval's work and happens once."""
    preparing = timed([*RUN, "--dry-run"], folder, ENV)
    run = timed(RUN, folder, ENV)
    count = run.outcome["requests"]["computed"]
    peak = max(run.peak_bytes, preparing.peak_bytes)
    print(
        f"{count:,} requests: {run.seconds:.1f} s with Ray's start and scoring, {count / run.seconds:,.0f} a second; "
        f"driver's peak {peak / 1e6:,.0f} MB; prepared in {preparing.seconds:.0f} s",
        flush=True,
    )


def throughput(folder):
    for requests in (100_000, 1_000_000):
        subfolder = folder / str(requests)
        write_checkpoints(subfolder, 1)
        write_task(subfolder, "many", (f"Question {n}:" for n in range(requests // 4)), "ABCD")
        measure(subfolder)


def long_prompts(folder):
    """A token is 100 bytes here, so that preparing takes minutes. Real tokens would fill a worker's supply sooner."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    checkpoint = write_checkpoints(folder, 1, max_position_embeddings=8192)
    core = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "word": 2}, unk_token="word"))
    core.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(" ")
    PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>").save_pretrained(checkpoint)
    write_task(folder, "long", (f"{n:099} " * 5000 for n in range(5000)), "A")
    measure(folder)
