"""Finds the neighbouring checkpoints between which a score has dropped. Checkpoints are numbered by their steps.

Nobody is blamed without a test that keeps the error rate, however often it looks. Where a mistake only costs time or
misses a drop, as in choosing a half, Wald's quicker test decides. Unlike a race, these tests take the samples to stand
for others like them, so that a run's ordinary jitter on one benchmark is no drop.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np

from evalsweep.orchestrator.policies.evidence import LEAST_UNBOUNDED, Block, Evidence
from evalsweep.orchestrator.policies.policy import Array, Marks, Need, next_look

Finding = Literal["none", "drop", "several", "gradual"]

_LEAST_SAMPLES = 64
_SURE_OF_HALF, _SURE_OF_NONE = 5.5, 4.0
"""Wald's test stops at these log odds."""
_SUDDEN = 0.25
"""A drop between neighbours is sudden if it is this share of the whole."""
_CAUTION = 1.645
_SPANS = 8
_SAMPLES_TO_FIND_PEAK = 500


class Drop(NamedTuple):
    before: int
    after: int
    size: float
    samples: int


class _Lacking(Exception):
    """The search has come to marks that are not known yet."""

    def __init__(self, need: Need) -> None:
        self.need = need


class Bisection:
    is_broad = False

    def __init__(self, size: int, margin: float, error_rate: float, *, knows_good: bool) -> None:
        """A drop of less than `margin` is none. Unless it `knows_good`, the first checkpoint need not be a good one."""
        self.size = size
        self.margin = margin
        self.error_rate = error_rate
        self._knows_good = knows_good
        self.doubtful: list[Drop] = []
        """These looked large enough, but the samples ran out before they were shown."""
        self._tested: dict[object, Drop | None] = {}
        self._sides: dict[object, bool] = {}
        self.finding: Finding | None = None
        self.whole: Drop | None = None
        """It is the drop between the two checkpoints that the search began with."""
        self.drops: list[Drop] = []

    def advance(self, marks: Marks, reach: float | None) -> Need:
        """Searches from the start each time, and remembers the tests that have ended."""
        self._marks, self._reach = marks, reach
        self.finding, self.whole, self.drops = None, None, []
        if len(order := sorted(marks)) < 2:
            return Need()
        try:
            self.whole = self._first_drop(order)
            self.drops = sorted(self._sudden(self.whole, _SUDDEN * self.whole.size)) if self.whole else []
        except _Lacking as lacking:
            return lacking.need
        findings: dict[int, Finding] = {0: "gradual" if self.whole else "none", 1: "drop"}
        self.finding = findings.get(len(self.drops), "several")
        return Need()

    def _first_drop(self, order: list[int]) -> Drop | None:
        """A run that has risen can drop and still end above its start. So some checkpoints between are tried too."""
        ends = order[0], order[-1]
        marks = sorted({order[round(part * (len(order) - 1) / _SPANS)] for part in range(_SPANS + 1)})
        others = [*((mark, ends[1]) for mark in reversed(marks[1:-1])), *itertools.pairwise(marks[:-1])]
        if self._knows_good or not others:
            return self._drop(*ends, self.margin, self.error_rate)
        if whole := self._drop(*ends, self.margin, self.error_rate / 2):
            return whole
        drops = (self._drop(*pair, self.margin, self.error_rate / 2 / len(others)) for pair in others)
        drop = next(filter(None, drops), None)
        return drop and self._widened(drop, marks)

    def _widened(self, drop: Drop, marks: list[int]) -> Drop:
        """The drop that was found first may be only the end of a decline, or the lesser of two."""
        samples = min(self.size, max(drop.samples, _SAMPLES_TO_FIND_PEAK))
        if any(len(self._marks[mark]) < samples for mark in marks):
            raise _Lacking(Need(marks, samples))
        means = {mark: float(self._marks[mark][:samples].mean()) for mark in marks}
        peak = max((mark for mark in marks if mark <= drop.before), key=means.__getitem__)
        trough = min((mark for mark in marks if mark >= drop.after), key=means.__getitem__)
        return Drop(peak, trough, size, samples) if (size := means[peak] - means[trough]) > drop.size / 2 else drop

    def _sudden(self, whole: Drop, least: float) -> Iterator[Drop]:
        """Yields a sudden drop within the whole, and those that the spans on either side of it still hold."""
        span = [checkpoint for checkpoint in sorted(self._marks) if whole.before <= checkpoint <= whole.after]
        if len(span) == 2:
            yield whole
            return
        least = max(least, self.margin)
        # Between two equal drops the score lies halfway down, and passes that level nowhere in particular.
        pairs = (self._crossing(span, whole, depth) for depth in (0.5, 0.25, 0.75))
        if drop := next(filter(None, (self._drop(*pair, least, self.error_rate / 3) for pair in pairs)), None):
            yield drop
            for before, after in ((whole.before, drop.before), (drop.after, whole.after)):
                if before != after and (rest := self._drop(before, after, least, self.error_rate / 2)):
                    yield from self._sudden(rest, least)

    def _crossing(self, span: list[int], whole: Drop, depth: float) -> tuple[int, int]:
        """Returns the neighbours between which the score passes this share of its way down."""
        while len(span) > 2:
            middle = len(span) // 2
            if (test := (span[middle], whole, depth, self._reach)) not in self._sides:
                self._sides[test] = self._is_above(span[middle], whole, depth)
            span = span[middle:] if self._sides[test] else span[: middle + 1]
        return span[0], span[1]

    def _is_above(self, checkpoint: int, whole: Drop, depth: float) -> bool:
        reach = whole.size * min(depth, 1 - depth)
        for lean in self._looks({checkpoint: 1, whole.before: depth - 1, whole.after: -depth}):
            if abs(self._log_odds(lean, -reach, reach)) >= _SURE_OF_HALF:
                break
        return bool(lean.mean() > 0)

    def _drop(self, before: int, after: int, least: float, level: float) -> Drop | None:
        if (test := (before, after, least, level, self._reach)) not in self._tested:
            self._tested[test] = self._test(before, after, least, level)
        return self._tested[test]

    def _test(self, before: int, after: int, least: float, level: float) -> Drop | None:
        """Returns the drop if it is significant and at least this large. Half of the level is kept for the end."""
        evidence, seen = Evidence(self._reach), 0
        for changes in self._looks({after: 1, before: -1}):
            block, seen = changes[seen:], len(changes)
            evidence.add(Block(len(block), np.count_nonzero(block), block.sum(), np.abs(block).sum(), block @ block), 0)
            size = -float(changes.mean())
            is_sure = evidence.log_wealth() >= math.log(2 / level) and seen >= _LEAST_SAMPLES
            # A step is picked for looking large, so it must be sudden beyond its own noise.
            doubt = _CAUTION * float(changes.std()) / math.sqrt(seen) if least > self.margin else 0
            if size - doubt >= least and (is_sure or (seen == self.size and _is_significant(changes, level / 2))):
                return Drop(before, after, size, seen)
            if self._log_odds(changes, -2 * least, 0) >= _SURE_OF_NONE:
                return None
        if size >= least:
            self.doubtful.append(Drop(before, after, size, seen))
        return None

    def _log_odds(self, values: Array, low: float, high: float) -> float:
        """Returns the log odds that the mean is `high` rather than `low`, if it is normal."""
        if len(values) < _LEAST_SAMPLES or (self._reach is None and np.count_nonzero(values) < LEAST_UNBOUNDED):
            return 0
        # Marks that have agreed so far may yet differ.
        variance = float(values.var()) + (2 * (self._reach or 0) ** 2 + 1e-12) / len(values)
        return (high - low) * float((values - (low + high) / 2).sum()) / variance

    def _looks(self, weights: Mapping[int, float]) -> Iterator[Array]:
        """Yields this combination of checkpoints' marks, on more and more samples."""
        look = 0
        while look < self.size:
            look = next_look(look, self.size)
            if any(len(self._marks[checkpoint]) < look for checkpoint in weights):
                raise _Lacking(Need(list(weights), look))
            yield np.sum([weight * self._marks[checkpoint][:look] for checkpoint, weight in weights.items()], axis=0)


def _is_significant(changes: Array, level: float) -> bool:
    """This is the test of a drop by flipping signs, in its normal form, corrected for continuity as McNemar's is."""
    spread = math.sqrt(changes @ changes)
    return spread > 0 and (-changes.sum() - np.abs(changes).max()) / spread > NormalDist().inv_cdf(1 - level)
