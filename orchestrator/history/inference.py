"""Tests the difference between two scores, and gives its interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

Array = NDArray[np.float64]

POWER = 0.8
_MOST_LOG = 100


@dataclass(frozen=True, slots=True)
class Difference:
    """Describes B less A. What the data cannot tell is None."""

    value: float
    test: str | None = None
    stderr: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None
    detectable: float | None = None
    """The test would find a true difference of this size, on this many samples, with a chance of `POWER`."""


def paired(a: Array, b: Array, alpha: float) -> Difference:
    """Tests marks of the same samples: by McNemar's test if each is 0 or 1, and otherwise by the paired t test."""
    if np.isin([a, b], (0, 1)).all():
        return _mcnemar(int((b > a).sum()), int((b < a).sum()), len(a), alpha)
    n = len(a)
    mean = float((b - a).mean())
    if n < 2:
        return Difference(mean)
    if (stderr := float((b - a).std(ddof=1)) / math.sqrt(n)) <= 1e-12 * abs(mean):
        # With no spread the t test is certain of anything, however few the samples.
        return Difference(mean, "sign", p=0.5 ** (n - 1) if mean else 1.0)
    return _student(mean, stderr, n - 1, alpha, "paired t")


def stratified(changes: Sequence[Array], weights: Sequence[float], alpha: float) -> Difference:
    """Tests a weighted sum of tasks' mean changes, with Welch and Satterthwaite's degrees of freedom."""
    value = math.fsum(weight * float(part.mean()) for weight, part in zip(weights, changes, strict=True))
    sizes = np.array([len(part) for part in changes])
    # A single sample says nothing of the spread, and may be all noise.
    spreads = np.array([part.var(ddof=1) if len(part) > 1 else part[0] ** 2 for part in changes])
    variances = np.square(weights) * spreads / sizes
    if (stderr := math.sqrt(variances.sum())) <= 1e-12 * abs(value):
        changed = sum(int(np.count_nonzero(part)) for part in changes)
        return Difference(value, "sign", p=0.5 ** (changed - 1) if value else 1.0)
    freedom = 1 / float(((variances / variances.sum()) ** 2 / np.maximum(1, sizes - 1)).sum())
    return _student(value, stderr, freedom, alpha, "paired t")


def unpaired(value: float, stderrs: Sequence[float | None], alpha: float) -> Difference:
    """Tests a difference from the standard errors of its independent parts, by the normal approximation."""
    if None in stderrs or not (stderr := math.hypot(*(part or 0 for part in stderrs))):
        return Difference(value)
    return _student(value, stderr, math.inf, alpha, "z")


def summed(parts: Sequence[tuple[float, Difference]], alpha: float) -> Difference:
    """Tests a weighted sum of independent differences, from their standard errors."""
    stderrs = [0 if part.test == "sign" else part.stderr and weight * part.stderr for weight, part in parts]
    return unpaired(math.fsum(weight * part.value for weight, part in parts), stderrs, alpha)


def exponentiated(logs: Difference, a: float, b: float) -> Difference:
    """Turns a difference of logs into that of two perplexities, on whose own scale no loss would be significant."""

    def bound(log: float | None) -> float | None:
        return None if log is None else b * math.exp(min(log - logs.value, _MOST_LOG)) - a

    # Within a sum, the difference is then as many standard errors as that of the logs is.
    stderr = None if logs.stderr is None else logs.stderr * (abs((b - a) / logs.value) if logs.value else a)
    detectable = None if logs.detectable is None else a * math.expm1(min(logs.detectable, _MOST_LOG))
    return Difference(b - a, logs.test, stderr, bound(logs.low), bound(logs.high), logs.p, detectable)


def holm(ps: Sequence[float | None]) -> list[float | None]:
    """Adjusts p-values for their number, so that the chance of any false finding is at most the chosen level."""
    order = sorted((p, place) for place, p in enumerate(ps) if p is not None)
    adjusted: list[float | None] = [None] * len(ps)
    highest = 0.0
    for rank, (p, place) in enumerate(order):
        adjusted[place] = highest = min(1.0, max(highest, (len(order) - rank) * p))
    return adjusted


def _mcnemar(fixed: int, broke: int, n: int, alpha: float) -> Difference:
    p = min(1.0, 2 * float(special.bdtr(min(fixed, broke), fixed + broke, 0.5))) if fixed + broke else 1.0
    # Bonett and Price's interval adds a flip each way. The plain one has no width where nothing flipped.
    up, down = (fixed + 1) / (n + 2), (broke + 1) / (n + 2)
    stderr = math.sqrt((up + down - (up - down) ** 2) / (n + 2))
    z = float(special.ndtri(1 - alpha / 2))
    reach = z + float(special.ndtri(POWER))
    # A difference needs at least as many flips as it is large, and an exact test about one more than a smooth one.
    detectable = max(reach * math.sqrt((up + down) / n), reach**2 / n) + 1 / n
    low, high = max(-1, up - down - z * stderr), min(1, up - down + z * stderr)
    return Difference((fixed - broke) / n, "McNemar", stderr, low, high, p, detectable if detectable <= 1 else None)


def _student(value: float, stderr: float, freedom: float, alpha: float, test: str) -> Difference:
    t, power = (float(special.stdtrit(freedom, chance)) for chance in (1 - alpha / 2, POWER))
    p = 2 * float(special.stdtr(freedom, -abs(value) / stderr))
    return Difference(value, test, stderr, value - t * stderr, value + t * stderr, p, (t + power) * stderr)
