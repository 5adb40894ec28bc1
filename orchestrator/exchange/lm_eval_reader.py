"""Reads the result files of lm-eval 0.3 and 0.4."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.exchange.results_file import (
    STEP_SETTINGS,
    ResultsFile,
    TaskResult,
    count,
    read_scores,
    revision_among,
    settings_key,
    step_among,
)
from evalsweep.tasks.keys import digest
from evalsweep.tasks.scores import Score, number

_MODEL_ARGUMENTS = ("peft", "delta", "lora_local_path", "gguf_file", "pretrained", "model", "path", "engine", "load")
_OF_THE_CHECKPOINT = (*_MODEL_ARGUMENTS, "subfolder", *STEP_SETTINGS)


def recognises(content: Mapping[str, Any]) -> bool:
    return isinstance(content.get("results"), dict) and isinstance(content.get("config"), dict)


def read(path: Path, content: Mapping[str, Any], model: str | None) -> ResultsFile:
    config = content["config"]
    arguments = _model_arguments(config.get("model_args"))
    name = next((arguments[key] for key in _MODEL_ARGUMENTS if arguments.get(key)), content.get("model_name") or model)
    if not name:
        raise ValueError("it names no model, so give one with --model")
    is_recent = "configs" in content or any("," in key for entry in content["results"].values() for key in entry)
    release = "0.4" if is_recent else "0.3"
    dtype = config.get("model_dtype") or arguments.get("dtype") or ""
    engine = {"engine": str(config.get("model") or "unknown"), "dtype": str(dtype).removeprefix("torch.") or None}
    revisions = (arguments.get("subfolder"), arguments.get("revision"), config.get("model_revision"))
    metadata = (task.get("metadata") for task in (content.get("configs") or {}).values())
    return ResultsFile(
        source=f"lm-eval {content.get('lm_eval_version') or release}",
        name=str(name),
        revision=revision_among(*revisions),
        engine=engine
        | {"tool": f"lm-eval {release}", "settings": settings_key(arguments, (*_OF_THE_CHECKPOINT, "dtype"))},
        finished_at=number(content.get("date")) or path.stat().st_mtime,
        results=list(_Parser(path, content, arguments).results()),
        step=step_among(arguments, *filter(None, metadata)),
    )


def _model_arguments(model_args: Any) -> dict[str, Any]:
    if isinstance(model_args, dict):
        return model_args
    pairs = (pair.partition("=") for pair in str(model_args or "").split(","))
    return {name.strip(): value for name, _, value in pairs if name}


class _Parser:
    def __init__(self, path: Path, content: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
        self._path = path
        self._content = content
        self._arguments = arguments
        self._subtasks = self._part("group_subtasks") or _by_indentation(content["results"])

    def results(self) -> Iterator[TaskResult]:
        """Yields the tasks' results, and then the groups'."""
        entries = self._part("groups") | self._content["results"]
        tasks = [result for task in entries if not self._leaves(task) for result in self._task(task, entries[task])]
        yield from tasks
        for group in filter(self._leaves, entries):
            for length, scores in _by_length(self._scores(group, entries[group], None)).items():
                by_task = {result.task: result for result in tasks if result.options.get("length") == length}
                members = [by_task[task] for task in self._leaves(group) if task in by_task]
                # At a length that some of its tasks did not run, the group's average has their -1 in it.
                if members and (not length or len(members) == len(self._leaves(group))):
                    yield _group(group, scores, members)

    def _part(self, name: str) -> dict[str, Any]:
        return dict(self._content.get(name) or {})

    def _leaves(self, group: str, within: tuple[str, ...] = ()) -> list[str]:
        members = [member for member in self._subtasks.get(group) or () if member not in (group, *within)]
        return list(
            dict.fromkeys(leaf for member in members for leaf in self._leaves(member, (*within, group)) or [member])
        )

    def _scores(self, task: str, entry: Mapping[str, Any], n: int | None) -> list[Score]:
        return list(read_scores(entry, n, self._part("higher_is_better").get(task) or {}))

    def _task(self, task: str, entry: Mapping[str, Any]) -> Iterator[TaskResult]:
        content = self._content
        config = content["config"]
        task_config = dict(self._part("configs").get(task) or {})
        sizes = self._part("n-samples").get(task) or {}
        n, total = count(sizes.get("effective")), count(sizes.get("original"))
        # lm-eval copies the model's arguments into each task's metadata.
        metadata = {
            key: value
            for key, value in (task_config.get("metadata") or {}).items()
            if key not in (*self._arguments, *STEP_SETTINGS)
        }
        metadata.pop("max_seq_lengths", None)
        # It writes a function as its source, or as an address in memory.
        config_text = re.sub(r" at 0x[0-9a-f]+", "", repr(sorted((task_config | {"metadata": metadata}).items())))
        lengths = _by_length(self._scores(task, entry, n))
        limit = number(config.get("limit"))
        if n and total and len(lengths) < 2:  # RULER's count is that of all its lengths together.
            limit = n if n < total else None
        options = {
            "fewshot": self._part("n-shot").get(task, task_config.get("num_fewshot", config.get("num_fewshot"))),
            "chat": bool(content.get("chat_template")) or None,
            "system": content.get("system_instruction"),
            "limit": limit if not limit or limit < 1 else int(limit),
        }
        seeds = [config.get(f"{name}_seed") for name in ("random", "numpy", "torch", "fewshot")]
        definition = [digest(config_text), self._part("versions").get(task), config.get("gen_kwargs"), seeds]
        definition += [content.get("fewshot_as_multiturn"), config.get("description_dict")]
        for length, scores in lengths.items():
            scores = [dataclasses.replace(score, n=None) for score in scores] if len(lengths) > 1 else scores
            set_options = {name: value for name, value in (options | {"length": length}).items() if value is not None}
            yield TaskResult(task, scores, set_options, definition, total=total, samples=self._samples(task))

    def _samples(self, task: str) -> Path | None:
        date = self._path.stem.rpartition("_")[2]
        path = self._path.with_name(f"samples_{task.replace('/', '__')}_{date}.jsonl")
        return path if path.is_file() else None


def _by_indentation(entries: Mapping[str, Any]) -> dict[str, list[str]]:
    """Finds groups' members by their aliases, as in ` - task`. Early releases show them in no other way."""
    members: dict[str, list[str]] = {}
    above: list[str] = []
    for name, entry in entries.items():
        indent = re.match(r"( +)- ", str(entry.get("alias", "")))
        above = above[: len(indent[1]) if indent else 0]
        if above:
            members.setdefault(above[-1], []).append(name)
        above.append(name)
    return members


def _by_length(scores: list[Score]) -> dict[int | None, list[Score]]:
    """Groups RULER's scores by length. It names its metrics by their lengths, and scores -1 for one not run."""
    if all(score.metric.isdecimal() for score in scores):
        return {int(score.metric): [score] for score in scores if score.value is not None and score.value >= 0}
    return {None: scores}


def _group(name: str, scores: list[Score], members: list[TaskResult]) -> TaskResult:
    def size(score: Score) -> int | None:
        member_scores = (part for member in members for part in member.scores)
        sizes = [part.n for part in member_scores if (part.metric, part.filter) == (score.metric, score.filter)]
        return None if None in sizes else sum(n or 0 for n in sizes) or None

    settings = [member.options for member in members]
    options = {key: value for key, value in settings[0].items() if all(other.get(key) == value for other in settings)}
    if limits := [member.options["limit"] for member in members if "limit" in member.options]:
        options["limit"] = max(limits)
    definition = sorted(digest([member.task, member.options, member.definition]) for member in members)
    scores = [dataclasses.replace(score, n=size(score)) for score in scores]
    return TaskResult(name, scores, options, definition, members)
