"""Runs lm-eval itself, as the reference for parity: `python reference.py CASES.json OUT.json`."""

import json
import sys
import tempfile
from pathlib import Path

import datasets
import lm_eval
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager


def read_from(mirror, cache):
    load = datasets.load_dataset

    def load_dataset(path, name=None, split=None, **_):
        files = {file.stem: str(file) for file in (Path(mirror) / path / (name or "default")).glob("*.jsonl")}
        # A cache of its own, as if this task were the first that lm-eval ever ran.
        splits = load("json", data_files=files, cache_dir=tempfile.mkdtemp(dir=cache))
        # lm-eval opens the few-shot split even where it draws nothing from it.
        return splits[split] if split else datasets.DatasetDict({"train": splits.get("test"), **splits})

    datasets.load_dataset = load_dataset


def evaluate(model, manager, case, backend, window):
    options = {"limit": case.get("limit"), "num_fewshot": case.get("fewshot"), "gen_kwargs": case.get("gen")}
    options |= {"apply_chat_template": case.get("chat", False), "system_instruction": case.get("system")}
    # On transformers, lm-eval gives log-likelihoods two more tokens than on vLLM, which is what we follow.
    model._max_length = window - 2 if backend == "hf" and not case.get("generates") else window
    # With a tokenizer that adds BOS, lm-eval starts a whole document with two.
    model.add_bos_token = False if case.get("rolling") else None
    found = lm_eval.simple_evaluate(model, tasks=[case["name"]], task_manager=manager, **options)
    return {"results": found["results"], "samples": found["samples"]}


def main():
    job = json.loads(Path(sys.argv[1]).read_text())
    settings = {"pretrained": job["model"], "dtype": "float32"}
    if job["backend"] == "hf":
        settings |= {"device": "cpu", "batch_size": 1}
    else:
        settings |= {"max_model_len": job["window"], "enforce_eager": True}
    model = get_model(job["backend"])(**settings)
    if job["backend"] == "hf":
        # lm-eval's backends differ here too: on vLLM it keeps special tokens in the text.
        model.tok_decode = lambda tokens, **_: model.tokenizer.decode(tokens, skip_special_tokens=False)
    else:
        # vLLM divides by its progress bar's time, which is 0 where bars are turned off.
        generate = model.model.generate
        model.model.generate = lambda *arguments, **settings: generate(*arguments, **settings | {"use_tqdm": False})
    included = job.get("include_path")
    folders = included or [Path(lm_eval.__file__).parent / "tasks" / folder for folder in job["folders"]]
    manager = TaskManager(include_path=folders, include_defaults=False)
    with tempfile.TemporaryDirectory() as cache:
        read_from(job["mirror"], cache)
        found = [evaluate(model, manager, case, job["backend"], job["window"]) for case in job["cases"]]
    Path(sys.argv[2]).write_text(json.dumps(found, default=lambda value: getattr(value, "tolist", value.__str__)()))


if __name__ == "__main__":
    main()
