"""Another tool's results, as its readers give them."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalsweep.tasks.keys import digest
from evalsweep.tasks.redaction import is_secret, redact
from evalsweep.tasks.scores import Score, number

_NEUTRAL = re.compile(
    r"batch|device|parallel|gpu|revision|trust_remote|cache_dir|use_cache|^tokenizer$|url|concurrent|retries|max_num"
)
_LOWER_IS_BETTER = re.compile(
    r"perplexity|(^|_)ppl$|bits_per_byte|brier|likelihood_difference|pct_stereotype|^(ter|wer)$"
)


@dataclass(slots=True)
class Finding:
    """One task's or group's result."""

    task: str
    scores: list[Score]
    options: dict[str, Any]
    definition: Any
    """All that the file says of how it was asked and scored, and nothing of the model."""
    members: list["Finding"] = field(default_factory=list)
    total: int | None = None
    samples: Path | None = None


@dataclass(frozen=True, slots=True)
class Foreign:
    source: str
    """The tool and its version."""
    name: str
    """The model's path or hub id."""
    revision: str | None
    engine: dict[str, Any]
    finished_at: float
    findings: list[Finding]


def read_scores(entry: Mapping[str, Any], n: int | None, up: Mapping[str, Any]) -> Iterator[Score]:
    """From keys such as `acc`, `acc_stderr` and `acc_stderr,none`. `up` gives the metrics' directions."""
    for key, value in entry.items():
        metric, comma, name = key.partition(",")
        if metric.endswith("_stderr") or key in ("samples", "sample_len") or isinstance(value, bool):
            continue
        # lm-eval scores 999 for a task that only collects answers.
        if isinstance(value, int | float) and (metric, value) != ("bypass", 999):
            stderr = number(entry.get(f"{metric}_stderr{comma}{name}"))
            direction = up.get(metric)
            direction = direction if isinstance(direction, bool) else not _LOWER_IS_BETTER.search(metric)
            yield Score(metric, name or "none", number(value), stderr, n, direction)


def settings_key(settings: Mapping[str, Any], without: Collection[str]) -> str:
    """Of those that may change numbers. Only their hash is kept, since any of them could hold a secret."""
    kept = {name: own for name, own in redact(settings).items() if name not in without and own is not None}
    return digest({name: str(own) for name, own in kept.items() if not _NEUTRAL.search(name) and not is_secret(name)})


def count(value: Any) -> int | None:
    return int(value) if isinstance(value, int | float) and 0 < value < 2**53 else None
