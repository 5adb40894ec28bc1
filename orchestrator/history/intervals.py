"""Gives a score its 95% interval, which for a share is Wilson's and so stays between 0 and 1."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

Z = 1.959963984540054

_NO_SHARE = re.compile(r"bleu|chrf|^ter$|perplexity|ppl|bits|bpb|margin|mcc|matthews|loss|_per_s|seconds|_ms$")


Interval = tuple[float, float] | tuple[None, None]


def of(row: Mapping[str, Any]) -> Interval:
    if parts := row.get("parts"):
        return of_sum(row["value"], parts)
    return interval(row["metric"], row["value"], row["stderr"], row["n"])


def of_sum(value: float, parts: Sequence[tuple[float, Mapping[str, Any]]]) -> Interval:
    """Takes a sum's weighted scores. Their reaches are added in squares, each way alone, as Newcombe adds them."""
    below, above = [], []
    for weight, part in parts:
        low, high = of(part)
        if low is None or high is None:
            return None, None
        below.append(weight * (part["value"] - low))
        above.append(weight * (high - part["value"]))
    return value - math.hypot(*below), value + math.hypot(*above)


def interval(metric: str, value: float | None, stderr: float | None, n: int | None) -> Interval:
    if value is None:
        return None, None
    if n and is_share(metric, value, stderr, n):
        variance = value * (1 - value)
        # Marks other than 0 and 1 spread less, as would more samples.
        is_binary = not stderr or n < 2 or math.isclose(stderr**2, variance / (n - 1), rel_tol=1e-4)
        return wilson(value, n if is_binary or not stderr or not variance else variance / stderr**2)
    if stderr is None:
        return None, None
    low, high = value - Z * stderr, value + Z * stderr
    return (max(0, low) if value >= 0 and _is_positive(metric) else low), high


def is_share(metric: str, value: float, stderr: float | None, n: int) -> bool:
    """Without a standard error it is a mean over samples only if there is just one."""
    return 0 <= value <= 1 and (stderr is not None or n == 1) and may_be_share(metric)


def wilson(share: float, n: float) -> tuple[float, float]:
    centre = (share + Z**2 / (2 * n)) / (1 + Z**2 / n)
    reach = Z * math.sqrt(share * (1 - share) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return (centre - reach if share else 0.0), (centre + reach if share < 1 else 1.0)


@functools.cache
def may_be_share(metric: str) -> bool:
    return not _NO_SHARE.search(metric)


@functools.cache
def _is_positive(metric: str) -> bool:
    return bool(re.search("bleu|chrf|^ter$|perplexity|ppl|bits|bpb", metric)) and "diff" not in metric
