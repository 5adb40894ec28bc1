"""Picks among a model's checkpoints by step, and orders them so that its curve takes shape early."""

import heapq
from collections.abc import Sequence
from itertools import groupby
from typing import TypeVar

from evalsweep.orchestrator.checkpoints.discovery import Checkpoint

T = TypeVar("T")


class Picker:
    """Picks for one entry of a sweep. It remembers its picks, so a deleted checkpoint's neighbour is not taken too."""

    def __init__(self) -> None:
        self._picked: dict[tuple[str, int], int] = {}

    def pick(self, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
        """Takes checkpoints in the order of their steps. One without a step, such as `final`, counts as the newest."""
        picked = []
        for _, group in groupby(checkpoints, key=lambda checkpoint: checkpoint.model):
            due = [checkpoint for checkpoint in group if _in_range(checkpoint) and self._is_due(checkpoint)]
            picked += due[-due[0].spec.last :] if due and due[0].spec.last else due
        return picked

    def _is_due(self, checkpoint: Checkpoint) -> bool:
        step, every = checkpoint.step, checkpoint.spec.every
        if not step or not every:
            return True
        return step >= every and self._picked.setdefault((checkpoint.model, step // every), step) == step


def _in_range(checkpoint: Checkpoint) -> bool:
    if checkpoint.spec.steps is None:
        return True
    first, last = checkpoint.spec.steps
    return checkpoint.step is not None and first <= checkpoint.step and (last is None or checkpoint.step <= last)


def by_halves(items: Sequence[T]) -> list[T]:
    """Returns the last, the first, and then always the middle of the widest gap, later gaps first."""
    order = [len(items) - 1, 0][: len(items)]
    gaps = [(1 - len(items), 0)]
    while gaps:
        width, start = (-number for number in heapq.heappop(gaps))
        if width > 1:
            order.append(middle := start + (width + 1) // 2)
            heapq.heappush(gaps, (start - middle, -start))
            heapq.heappush(gaps, (middle - start - width, -middle))
    return [items[place] for place in order]
