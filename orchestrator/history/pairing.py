"""Finds the difference between two stored scores: over the same documents if they have them, or else unpaired."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from evalsweep.orchestrator.history import inference, intervals, series
from evalsweep.orchestrator.history.inference import Array, Difference
from evalsweep.orchestrator.history.marks import DocumentKey, MarkReader, ScoreMarks, TaskMarks
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.queries import Row
from evalsweep.orchestrator.text import listed

_MARKS_HELD = 256


class Flip(NamedTuple):
    """Names a sample whose mark differs, by its place among the samples of each of two results."""

    a: Row
    b: Row
    place_a: int
    place_b: int
    is_fixed: bool


@dataclass(frozen=True, slots=True)
class MatchedSamples:
    """Gives the places of the documents that two results of one task have in common."""

    a: TaskMarks
    b: TaskMarks
    places_a: list[int]
    places_b: list[int]

    @property
    def keys(self) -> list[DocumentKey]:
        return [self.a.keys[place] for place in self.places_a]

    def changes(self) -> Array:
        return self.b.shares(self.places_b) - self.a.shares(self.places_a)

    def flips(self) -> Iterator[Flip]:
        changes = self.b.marks[self.places_b] - self.a.marks[self.places_a]
        for index in np.flatnonzero(changes):
            places = self.a.places[self.places_a[index]], self.b.places[self.places_b[index]]
            yield Flip(self.a.row, self.b.row, *places, bool(changes[index] > 0))


@dataclass(frozen=True, slots=True)
class Contrast:
    """Holds two scores, as they are on the samples compared, and the test of their difference."""

    a: float
    b: float
    difference: Difference
    matches: list[MatchedSamples] = field(default_factory=list)
    """It is empty if the test is unpaired."""
    note: str = ""
    weights: list[float] = field(default_factory=list)
    """The difference, or that of the logs, is the sum of the matches' mean changes with these weights."""

    @property
    def n(self) -> int:
        return sum(len(match.places_a) for match in self.matches)

    def flips(self) -> list[Flip] | None:
        """Returns None where samples are not simply right or wrong."""
        if not self.matches or not all(match.a.is_graded and match.b.is_graded for match in self.matches):
            return None
        return [flip for match in self.matches for flip in match.flips()]


class Pairing:
    def __init__(self, database: Database, alpha: float = 0.05) -> None:
        self._reader = MarkReader(database)
        self._alpha = alpha
        self._held: dict[tuple[int, str, str], ScoreMarks | None] = {}

    def contrast(self, a: Row, b: Row) -> Contrast:
        """Compares two scores, which must both have a value."""
        if series.is_speed(a):  # Its runs follow one another, so their spread leaves out how a machine drifts.
            return Contrast(a["value"], b["value"], Difference(b["value"] - a["value"]))
        if a.get("parts") and b.get("parts"):
            return self._of_suite(a, b)
        if not (marks_a := self._marks(a)) or not (marks_b := self._marks(b)):
            return self._unpaired(a, b, "no score per sample")
        matches = [_match(task, marks_b.tasks[name]) for name, task in marks_a.tasks.items() if name in marks_b.tasks]
        weightings = marks_a.weightings & marks_b.weightings
        # A limited run's samples lie within the full run's. Any other overlap would be a matter of chance.
        is_nested = all(len(match.places_a) == min(len(match.a.keys), len(match.b.keys)) for match in matches)
        if marks_a.tasks.keys() != marks_b.tasks.keys() or not weightings or not is_nested:
            return self._unpaired(a, b, "the documents differ")
        return self._paired(a, b, matches, by_sample="sample" in weightings)

    def _marks(self, row: Row) -> ScoreMarks | None:
        """Holds those that were used last, since one checkpoint is often compared with several."""
        key = row["id"], row["metric"], row["filter"]
        self._held[key] = marks = self._held.pop(key) if key in self._held else self._reader.marks(row)
        if len(self._held) > _MARKS_HELD:
            del self._held[next(iter(self._held))]
        return marks

    def _of_suite(self, a: Row, b: Row) -> Contrast:
        """Pairs each member's samples, and adds up the differences with the suite's weights."""
        value_a, value_b, parts = a["value"], b["value"], []
        for (weight_a, row_a), (weight, row_b) in zip(a["parts"], b["parts"], strict=True):
            if (row_a["metric"], row_a["filter"]) != (row_b["metric"], row_b["filter"]):
                return self._unpaired(a, b, f"{row_b['task']} has another metric on each side")
            parts.append((weight, part := self.contrast(row_a, row_b)))
            value_a += weight_a * (part.a - row_a["value"])
            value_b += weight * (part.b - row_b["value"])
        matches = [match for _, part in parts for match in part.matches]
        notes = [
            f"{row['task']}: {part.note}" for (_, row), (_, part) in zip(b["parts"], parts, strict=True) if part.note
        ]
        if all(part.weights for _, part in parts) and not any(match.b.is_log for match in matches):
            weights = [weight * inner for weight, part in parts for inner in part.weights]
            difference = inference.stratified([match.changes() for match in matches], weights, self._alpha)
            return Contrast(value_a, value_b, difference, matches, listed(notes, 2), weights)
        difference = inference.summed([(weight, part.difference) for weight, part in parts], self._alpha)
        is_paired = all(part.matches for _, part in parts)
        return Contrast(value_a, value_b, difference, matches if is_paired else [], listed(notes, 2))

    def _paired(self, a: Row, b: Row, matches: list[MatchedSamples], *, by_sample: bool) -> Contrast:
        """Weighs the samples as the group's average does: each sample alike, or else each task alike."""
        n = sum(len(match.places_a) for match in matches)
        weighted = [(match, 1 if by_sample else n / len(match.places_a) / len(matches)) for match in matches]
        shares_a = np.concatenate([match.a.shares(match.places_a) * weight for match, weight in weighted])
        shares_b = np.concatenate([match.b.shares(match.places_b) * weight for match, weight in weighted])
        is_whole = all(len(match.a.keys) == len(match.b.keys) for match in matches)
        value_a, value_b = a["value"], b["value"]
        task_weights = [weight * len(match.places_a) / n for match, weight in weighted]
        if not is_whole:
            value_a = float(np.average([match.a.value(match.places_a) for match in matches], weights=task_weights))
            value_b = float(np.average([match.b.value(match.places_b) for match in matches], weights=task_weights))
        difference = inference.paired(shares_a, shares_b, self._alpha)
        are_logs = [task.is_log for match in matches for task in (match.a, match.b)]
        if any(are_logs):
            if not all(are_logs) or difference.value * (value_b - value_a) < 0:
                return self._unpaired(a, b, "its tasks pull different ways")
            difference = inference.exponentiated(difference, value_a, value_b)
        note = "" if is_whole else f"on the {n:,} samples that both have"
        return Contrast(value_a, value_b, difference, matches, note, task_weights)

    def _unpaired(self, a: Row, b: Row, why: str) -> Contrast:
        difference = inference.unpaired(b["value"] - a["value"], [_stderr(a), _stderr(b)], self._alpha)
        if re.search("perplexity|ppl", a["metric"]) and difference.test and min(a["value"], b["value"]) > 0:
            stderrs = [row["stderr"] / row["value"] for row in (a, b)]
            logs = inference.unpaired(math.log(b["value"] / a["value"]), stderrs, self._alpha)
            difference = inference.exponentiated(logs, a["value"], b["value"])
        note = f"unpaired: {why}" if difference.test else f"untested: {why}, and no standard error"
        return Contrast(a["value"], b["value"], difference, note=note)


def _stderr(row: Row) -> float | None:
    """A share of 0 or 1 has a standard error of 0, and is far from certain. Its interval then stands in."""
    low, high = intervals.of(row)
    if row["stderr"] == 0 and low is not None and high is not None:
        return (high - low) / intervals.Z
    stderr: float | None = row["stderr"]
    return stderr


def _match(a: TaskMarks, b: TaskMarks) -> MatchedSamples:
    places = {key: place for place, key in enumerate(b.keys)}
    shared = [place for place, key in enumerate(a.keys) if key in places]
    return MatchedSamples(a, b, shared, [places[a.keys[place]] for place in shared])
