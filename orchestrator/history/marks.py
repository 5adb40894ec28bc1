"""A score's part from each sample, under the content of its document, so that two results can be paired."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from evalsweep.orchestrator.history.inference import Array
from evalsweep.orchestrator.store import queries, sealed, shards
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.tasks.keys import digest
from evalsweep.tasks.samples import thaw
from evalsweep.tasks.scores import plain

Key = tuple[str, int]
"""A document's hash, and how many equal ones precede it."""
Link = Callable[[float], tuple[float, float]]
"""Turns a ratio of sums over samples into the metric, and gives its slope there."""


def _mean(ratio: float) -> tuple[float, float]:
    return ratio, 1


def _perplexity(ratio: float) -> tuple[float, float]:
    """Its log."""
    return -ratio, -1


def _bits(ratio: float) -> tuple[float, float]:
    return -ratio / math.log(2), -1 / math.log(2)


@dataclass(frozen=True, slots=True)
class Part:
    """One task's samples."""

    row: Row
    keys: Sequence[Key]
    places: Sequence[int]
    """Among the result's samples, of which some may lack the metric."""
    marks: Array
    sizes: Array
    """What each mark is a sum over, such as a document's words. Otherwise 1."""
    link: Link

    @property
    def is_graded(self) -> bool:
        """Whether each mark says how right its sample is."""
        return self.link is _mean and self.row["higher_is_better"] is not False and all(0 <= m <= 1 for m in self.marks)

    @property
    def is_log(self) -> bool:
        return self.link is _perplexity

    def value(self, places: Sequence[int] | slice = slice(None)) -> float:
        """The metric of these samples."""
        mean = float(self.shares(places).mean())
        return math.exp(min(mean, 700)) if self.is_log else mean

    def shares(self, places: Sequence[int] | slice = slice(None)) -> Array:
        """Numbers whose mean is the metric, or its log, and whose spread gives its error (the delta method)."""
        marks, sizes = self.marks[places], self.sizes[places]
        if self.link is _mean and (sizes == 1).all():
            return marks
        value, slope = self.link(ratio := marks.sum() / sizes.sum())
        shares: Array = value + slope * (marks - ratio * sizes) / sizes.mean()
        return shares


@dataclass(frozen=True, slots=True)
class Marks:
    parts: dict[str, Part]
    """By task. A group has several."""
    weightings: frozenset[str]
    """Those that give the group's average: by `sample`, or by `task`."""


class Reader:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._keys = functools.cache(self._read_keys)

    def marks(self, row: Row) -> Marks | None:
        """None unless the score can be made again from stored samples, as that of F1 or BLEU cannot."""
        alike = Filter(metrics=[row["metric"]], filters=[row["filter"]])
        found = [self._part(own) for own in (queries.members(self._database, row, alike) if row["members"] else [row])]
        if not (parts := [own for own in found if own]) or len(parts) < len(found):
            return None
        values, counts = [own.row["value"] for own in parts], [len(own.keys) for own in parts]
        averages = {"sample": np.average(values, weights=counts), "task": np.mean(values)}
        weightings = frozenset(name for name, own in averages.items() if _is_same(float(own), row["value"]))
        return Marks({own.row["task"]: own for own in parts}, weightings) if weightings else None

    def _part(self, row: Row) -> Part | None:
        if not row["file"] or row["value"] is None:
            return None
        marks = sealed.read_marks(self._database.folder / row["file"])
        found = [own.get(row["filter"], {}).get("metrics", {}).get(row["metric"]) for own in marks]
        kept = [place for place, own in enumerate(found) if own is not None]
        pairs = [_as_pair(found[place]) for place in kept]
        if not pairs or None in pairs or row["n"] != len(pairs):
            return None
        values, sizes = np.array(pairs, dtype=float).T
        if (sizes < 0).any() or not sizes.sum():
            return None
        keys = self._keys(tuple(row["shards"]))
        is_pair = isinstance(found[kept[0]], list)
        # The formula is known by its giving the stored score. A pair that is no sum of logs may be F1's labels.
        for link in (_perplexity, _bits) if is_pair else (_mean, _perplexity):
            part = Part(row, [keys[place] for place in kept], kept, values, sizes, link)
            if _is_same(part.value(), row["value"]) and not (is_pair and values.max() > 0):
                return part
        return None

    def _read_keys(self, names: Sequence[str]) -> list[Key]:
        seen: Counter[str] = Counter()
        keys = []
        for doc in (doc for name in names for doc in shards.read_docs(self._database.folder, name)):
            seen[key := digest(plain(thaw(doc)))] += 1
            keys.append((key, seen[key] - 1))
        return keys


def _as_pair(mark: Any) -> tuple[float, float] | None:
    pair = mark if isinstance(mark, list) else [mark, 1]
    return (pair[0], pair[1]) if len(pair) == 2 and all(isinstance(own, int | float) for own in pair) else None


def _is_same(one: float, other: float | None) -> bool:
    return other is not None and math.isclose(one, other, rel_tol=1e-6, abs_tol=1e-9)
