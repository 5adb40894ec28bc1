"""Sums up several independent answers to one question. Users' task code imports this module, so it stays here."""

import math
from collections.abc import Callable, Sequence
from typing import Any

NO_ANSWER = "[invalid]"
"""lm-eval's filters, and ours, give this when they find no answer."""


def pass_at(k: int, right: Sequence[Any]) -> float:
    """Estimates the chance that k answers hold a right one, without bias (Chen et al. 2021)."""
    return 1 - math.comb(len(right) - int(sum(right)), k) / math.comb(len(right), k)


def sizes(repeats: int) -> list[int]:
    """Returns the values of k to report."""
    return sorted({repeats, *(2**power for power in range(repeats.bit_length()))})


def majority(answers: Sequence[Any], marks: Sequence[float], same: Callable[[Any, Any], bool]) -> float:
    """Returns the mark of the commonest answer. A tie gets the mean of its marks, as a fair draw would on average."""
    votes: dict[int, list[float]] = {}  # The marks of equal answers are kept under the place of the first.
    for place, (answer, mark) in enumerate(zip(answers, marks, strict=True)):
        if answer not in (NO_ANSWER, "", None):
            equals = (first for first in votes if answers[first] == answer or same(answers[first], answer))
            votes.setdefault(next(equals, place), []).append(mark)
    most = max(map(len, votes.values()), default=0)
    winners = [mark for group in votes.values() if len(group) == most for mark in group]
    return sum(winners) / len(winners) if winners else 0.0
