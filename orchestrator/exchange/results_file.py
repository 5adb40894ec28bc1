"""Defines the form in which the readers give another tool's results."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalsweep.tasks.keys import digest
from evalsweep.tasks.redaction import is_secret, redact
from evalsweep.tasks.requests import Response
from evalsweep.tasks.samples import Sample
from evalsweep.tasks.scores import Score, number

STEP_SETTINGS = ("step", "global_step", "ckpt_step", "iteration")
_NEUTRAL = re.compile(
    r"batch|device|parallel|gpu|revision|trust_remote|cache_dir|use_cache|^tokenizer$|url|concurrent|retries|max_num"
)
_LOWER_IS_BETTER = re.compile(
    r"perplexity|(^|_)ppl$|bits_per_byte|brier|likelihood_difference|pct_stereotype|^(ter|wer)$"
)


@dataclass(slots=True)
class TaskResult:
    """Holds the result of one task or group."""

    task: str
    scores: list[Score]
    options: dict[str, Any]
    definition: Any
    """It holds all that the file says of how the task was asked and scored, and nothing of the model."""
    members: list["TaskResult"] = field(default_factory=list)
    total: int | None = None
    samples: Path | None = None
    """This file of the other tool's has its samples."""


@dataclass(slots=True)
class LoggedSample:
    sample: Sample
    responses: list[Response]
    marks: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ResultsFile:
    source: str
    """It names the tool and its version."""
    name: str
    """It is the model's path or hub id."""
    revision: str | None
    engine: dict[str, Any]
    finished_at: float
    results: list[TaskResult]
    step: int | None = None
    """It is set where the file has a setting for the step."""


def read_scores(entry: Mapping[str, Any], n: int | None, directions: Mapping[str, Any]) -> Iterator[Score]:
    """Reads scores from keys such as `acc`, `acc_stderr` and `acc_stderr,none`."""
    for key, value in entry.items():
        metric, comma, name = key.partition(",")
        if metric.endswith("_stderr") or key in ("samples", "sample_len") or isinstance(value, bool):
            continue
        # lm-eval scores 999 for a task that only collects answers.
        if isinstance(value, int | float) and (metric, value) != ("bypass", 999):
            stderr = number(entry.get(f"{metric}_stderr{comma}{name}"))
            higher_is_better = directions.get(metric)
            if not isinstance(higher_is_better, bool):
                higher_is_better = not _LOWER_IS_BETTER.search(metric)
            yield Score(metric, name or "none", number(value), stderr, n, higher_is_better)


def settings_key(settings: Mapping[str, Any], without: Collection[str]) -> str:
    """Hashes the settings that may change numbers. Only the hash is kept, since any of them could hold a secret."""
    kept = {name: str(value) for name, value in redact(settings).items() if name not in without and value is not None}
    return digest({name: text for name, text in kept.items() if not _NEUTRAL.search(name) and not is_secret(name)})


def revision_among(subfolder: Any, *revisions: Any) -> str | None:
    """Returns one name for a revision and a folder within it, since either may be what has the step."""
    revision = next((str(name) for name in revisions if name), None)
    return "-".join(filter(None, [None if revision == "main" else revision, str(subfolder)])) if subfolder else revision


def step_among(*settings: Mapping[str, Any]) -> int | None:
    values = (str(own[name]) for own in settings for name in STEP_SETTINGS if name in own)
    return next((int(value) for value in values if re.fullmatch(r"[0-9]{1,15}", value)), None)


def count(value: Any) -> int | None:
    return int(value) if isinstance(value, int | float) and 0 < value < 2**53 else None
