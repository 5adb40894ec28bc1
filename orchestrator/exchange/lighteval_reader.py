"""Reads the result files of lighteval."""

import contextlib
import datetime
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.exchange import lighteval_details
from evalsweep.orchestrator.exchange.results_file import (
    ResultsFile,
    TaskResult,
    count,
    read_scores,
    revision_among,
    settings_key,
    step_among,
)
from evalsweep.tasks.keys import digest

_DEFINING_FIELDS = (
    "hf_repo",
    "hf_subset",
    "prompt_function",
    "evaluation_splits",
    "generation_size",
    "stop_sequence",
    "version",
)


def recognises(content: Mapping[str, Any]) -> bool:
    return isinstance(content.get("results"), dict) and isinstance(content.get("config_general"), dict)


def read(path: Path, content: Mapping[str, Any], model: str | None) -> ResultsFile:
    general = content["config_general"]
    config = general.get("model_config") or {}
    if not (name := general.get("model_name") or config.get("model_name") or model):
        raise ValueError("it names no model, so give one with --model")
    sampling = config.get("generation_parameters") or general.get("generation_parameters") or {}
    shared = {
        "limit": count(general.get("max_samples")),
        "system": config.get("system_prompt"),
        "gen": {key: value for key, value in sampling.items() if value is not None} or None,
    }
    # `all` is a mean of whatever tasks one command happened to run.
    entries = {key: entry for key, entry in content["results"].items() if key != "all"}
    by_key = {key: _result(key, entry, content.get("config_tasks") or {}, shared) for key, entry in entries.items()}
    details, seen = lighteval_details.find(path, str(name)), set()
    for key, result in by_key.items():
        result.samples = details.get(lighteval_details.task_key(key))
        # Older keys end in a switch for dropping examples, so two may differ in nothing that is read here.
        if (identity := repr((result.definition, result.options))) in seen:
            result.definition = [*result.definition, key]
        seen.add(identity)
    results = [result for key, result in by_key.items() if result.scores and ":_average" not in key]
    for group in (result for key, result in by_key.items() if ":_average" in key):
        group.task = group.task.removesuffix(":_average")
        group.members = [
            result for result in results if result.task.startswith(f"{group.task}:") and result.options == group.options
        ]
        group.definition = sorted(digest([member.task, member.definition]) for member in group.members)
        if group.scores:
            results.append(group)
    dtype = str(config.get("dtype") or general.get("model_dtype") or "").removeprefix("torch.") or None
    engine = {"engine": "lighteval", "dtype": dtype, "tool": "lighteval"}
    elsewhere = ("model_name", "subfolder", "dtype", "generation_parameters", "system_prompt")
    engine["settings"] = settings_key(config, elsewhere)
    # Older files may give a branch in place of the commit, and nanotron's have the trainer's whole config.
    branch = sha if not re.fullmatch("[0-9a-f]{40}", sha := str(general.get("model_sha") or "")) else None
    revision = revision_among(config.get("subfolder"), config.get("revision") or branch)
    step = step_among((general.get("config") or {}).get("general") or {})
    return ResultsFile("lighteval", str(name), revision, engine, _finished_at(path), results, step)


def _result(key: str, entry: Mapping[str, Any], configs: Mapping[str, Any], shared: Mapping[str, Any]) -> TaskResult:
    """Reads one task's result. Its key is `task|shots`, or in older files `suite|task|shots`."""
    parts = key.split("|")
    names = [part for part in parts if not part.isdecimal()]
    config = configs.get(key) or configs.get("|".join(names)) or {}
    directions: dict[str, Any] = {}
    for metric in config.get("metrics") or config.get("metric") or ():
        if isinstance(metric, dict):
            direction = metric.get("higher_is_better")
            directions |= direction if isinstance(direction, dict) else {str(metric.get("metric_name")): direction}
    options = {"fewshot": next((int(part) for part in parts if part.isdecimal()), None), **shared}
    n, total = count(config.get("effective_num_docs")), count(config.get("original_num_docs"))
    return TaskResult(
        names[-1] if names else key,
        list(read_scores(entry, n, directions)),
        {name: value for name, value in options.items() if value is not None},
        [names, {name: config.get(name) for name in _DEFINING_FIELDS}],
        total=total,
    )


def _finished_at(path: Path) -> float:
    """Takes the time from the file's name, since the times within it count from when its machine started."""
    with contextlib.suppress(ValueError):
        return datetime.datetime.strptime(path.stem.rpartition("_")[2], "%Y-%m-%dT%H-%M-%S.%f").timestamp()
    return path.stat().st_mtime
