"""Writes one checkpoint's results and samples as lm-eval's own files."""

import datetime
import hashlib
import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from evalsweep.orchestrator.durable import durably
from evalsweep.orchestrator.history import series
from evalsweep.orchestrator.history.samples import samples_of
from evalsweep.orchestrator.store.queries import Row
from evalsweep.tasks.definitions import Function, Group, Task, walk
from evalsweep.workers.devices import version

_PARTS = ("results", "groups", "group_subtasks", "configs", "versions", "n-shot", "higher_is_better", "n-samples")


class TaskEntry(NamedTuple):
    """Describes a task or a group as lm-eval does."""

    name: str
    members: list[str] | None = None
    config: Mapping[str, Any] = {}

    @classmethod
    def of(cls, definition: Task | Group) -> Self:
        if isinstance(definition, Group):
            return cls(definition.name, [member.name for member in definition.members])
        return cls(definition.name, config=walk(definition.config, Function, lambda code: code.name))


def write(
    target: Path,
    config: Mapping[str, Any],
    entries: Sequence[TaskEntry],
    scores: Sequence[Row],
    store: Path | None,
    *,
    is_folder: bool = False,
) -> Path:
    """Returns the path of the results file. `config` is lm-eval's field. With a `store`, samples are written too."""
    results = [row for row in series.leading(scores) if row["file"]]
    name = str(config["model_args"].get("peft") or config["model_args"]["pretrained"])
    folder_name = re.sub(r"[\"<>:/|\\?*\[\]]+", "__", name)
    date = datetime.datetime.now().isoformat(timespec="microseconds").replace(":", "-")
    is_file = target.suffix == ".json" and not is_folder
    folder = target.parent if is_file else target / folder_name
    hashes = {}
    for task in dict.fromkeys(result["task"] for result in results) if store else ():
        assert store
        content = hashlib.sha256()
        first = 0
        with durably(folder / f"samples_{task.replace('/', '__')}_{date}.jsonl") as stream:
            for result in (result for result in results if result["task"] == task):
                for sample in _samples(store, result, first):
                    content.update("".join(sample[f"{part}_hash"] for part in ("doc", "prompt", "target")).encode())
                    stream.write(json.dumps(sample).encode() + b"\n")
                first += result["total"] or 0  # RULER's lengths follow one another.
        hashes[task] = content.hexdigest()
    summary = _summary(entries, scores) | {
        "config": config,
        "git_hash": None,
        "date": time.time(),
        "lm_eval_version": version("lm_eval"),
        "evalsweep_version": version("evalsweep"),
        "task_hashes": hashes,
        "model_source": config["model"],
        "model_name": name,
        "model_name_sanitized": folder_name,
    }
    path = folder / f"{target.stem if is_file else 'results'}_{date}.json"
    with durably(path) as stream:
        stream.write(json.dumps(summary, indent=2, default=str).encode())
    return path


def _summary(entries: Sequence[TaskEntry], scores: Sequence[Row]) -> dict[str, Any]:
    parts: dict[str, dict[str, Any]] = {name: {} for name in _PARTS}
    for task in entries:
        name = task.name
        rows = [row for row in scores if row["task"] == name]
        result: dict[str, Any] = {"name": name, "alias": name}
        for row in rows:
            result[f"{row['metric']},{row['filter']}"] = _defined(row["value"])
            result[f"{row['metric']}_stderr,{row['filter']}"] = _defined(row["stderr"])
            parts["higher_is_better"].setdefault(name, {})[row["metric"]] = row["higher_is_better"]
        if task.members is not None:
            parts["group_subtasks"][name] = task.members
            parts["results"][name] = result
            parts["versions"][name] = "N/A"
            if rows:
                parts["groups"][name] = result
                if "fewshot" in rows[0]["options"]:
                    parts["n-shot"][name] = rows[0]["options"]["fewshot"]
        elif rows:
            results = {row["task_hash"]: row for row in reversed(rows)}.values()
            size, total = (sum(row[count] or 0 for row in results) for count in ("n", "total"))
            shots = rows[0]["options"].get("fewshot", 0)
            alias = task.config.get("task_alias") or name
            parts["results"][name] = result | {"alias": alias, "sample_len": size or None}
            parts["configs"][name] = {**task.config, "num_fewshot": shots}
            parts["versions"][name] = (task.config.get("metadata") or {}).get("version", "Yaml")
            parts["n-shot"][name] = shots
            if size:
                parts["n-samples"][name] = {"original": total or size, "effective": size}
    return {name: part for name, part in parts.items() if part or name != "groups"}


def _defined(number: float | None) -> float | str:
    return "N/A" if number is None else number


def _samples(store: Path, result: Row, first_id: int) -> Iterator[dict[str, Any]]:
    settings = dict(result["options"].get("gen", {}))
    settings |= {"until": settings.pop("stop", []), "max_gen_toks": settings.pop("max_tokens", None)}
    for _, row in samples_of(store, result):
        arguments: dict[str, Any] = {}
        responses: list[list[Any]] = []
        for request, response in zip(row["requests"], row["responses"], strict=True):
            if not request["repeat"]:
                second = {"generate_until": settings, "loglikelihood": request["continuation"]}.get(request["kind"])
                rest = {} if second is None else {"arg_1": second}
                arguments[f"gen_args_{len(arguments)}"] = {"arg_0": request["prompt"], **rest}
                responses.append([])
            responses[-1].append([response, request["is_greedy"]] if request["kind"] == "loglikelihood" else response)
        yield {
            "doc_id": first_id + row["doc_id"],
            "doc": row["doc"],
            "target": str(row["target"]),
            "arguments": arguments,
            "resps": _as_text(responses),
            "filtered_resps": _as_text(row["filtered"]),
            "filter": row["filter"],
            "metrics": list(row["metrics"]),
            "doc_hash": _hash(json.dumps(row["doc"], indent=2, ensure_ascii=False)),
            "prompt_hash": _hash(row["prompt"]),
            "target_hash": _hash(str(row["target"])),
            **row["metrics"],
        }


def _as_text(value: Any) -> Any:
    return [_as_text(item) for item in value] if isinstance(value, list) else str(value)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
