"""Defines a score, and the JSON form of what a scorer returns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Score:
    metric: str
    filter: str
    value: float | None
    stderr: float | None
    n: int | None
    """The number of samples is unknown only for some results of other tools."""
    higher_is_better: bool | None


def main_score(scores: Sequence[Score]) -> Score:
    """Returns the score that stands for its task: the first, but an accuracy rather than a perplexity."""
    return min(scores, key=lambda score: (score.value is None, score.higher_is_better is False))


def number(value: Any) -> float | None:
    """Returns the value if it is a finite number. lm-eval writes "N/A" and NaN for what is undefined."""
    value = plain(value)
    return float(value) if isinstance(value, int | float) else None


def plain(value: Any) -> Any:
    """Returns a value that strict JSON can hold."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    match value:
        case float():
            return value if math.isfinite(value) else None
        case None | bool() | int() | str():
            return value
        case list() | tuple():
            return [plain(item) for item in value]
        case Mapping():
            return {str(key): plain(item) for key, item in value.items()}
    return str(value)
