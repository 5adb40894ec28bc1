"""Reads each sample's mark, which is its part in a score, keyed by its document so that two results can be paired."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from evalsweep.orchestrator.history import scores, smooth
from evalsweep.orchestrator.history.choices import ChoiceReader
from evalsweep.orchestrator.history.inference import Array
from evalsweep.orchestrator.store import sealed, shards
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.tasks.keys import digest
from evalsweep.tasks.samples import thaw
from evalsweep.tasks.scores import plain

DocumentKey = tuple[str, int]
"""It holds a document's hash, and how many equal documents precede it."""
Link = Callable[[float], tuple[float, float]]
"""It turns a ratio of sums over samples into the metric, and gives its slope there."""


def _mean(ratio: float) -> tuple[float, float]:
    return ratio, 1


def _perplexity(ratio: float) -> tuple[float, float]:
    """Returns the perplexity's log, and the slope of that."""
    return -ratio, -1


def _bits(ratio: float) -> tuple[float, float]:
    return -ratio / math.log(2), -1 / math.log(2)


@dataclass(frozen=True, slots=True)
class TaskMarks:
    """Holds the marks of one task's samples."""

    row: Row
    keys: Sequence[DocumentKey]
    places: Sequence[int]
    """These are the marks' places among the result's samples, of which some may lack the metric."""
    marks: Array
    sizes: Array
    """Each mark is a sum over this many units, such as a document's words, or else over 1."""
    link: Link

    @property
    def is_graded(self) -> bool:
        """Tells whether each mark says how right its sample is."""
        is_plain = self.link is _mean and self.row["metric"] not in smooth.METRICS
        return is_plain and self.row["higher_is_better"] is not False and all(0 <= mark <= 1 for mark in self.marks)

    @property
    def is_log(self) -> bool:
        return self.link is _perplexity

    def value(self, places: Sequence[int] | slice = slice(None)) -> float:
        """Returns the metric of these samples."""
        mean = float(self.shares(places).mean())
        return math.exp(min(mean, 700)) if self.is_log else mean

    def shares(self, places: Sequence[int] | slice = slice(None)) -> Array:
        """Returns numbers whose mean is the metric, or its log, and whose spread gives its error (the delta method)."""
        marks, sizes = self.marks[places], self.sizes[places]
        if self.link is _mean and (sizes == 1).all():
            return marks
        value, slope = self.link(ratio := marks.sum() / sizes.sum())
        shares: Array = value + slope * (marks - ratio * sizes) / sizes.mean()
        return shares


@dataclass(frozen=True, slots=True)
class ScoreMarks:
    tasks: dict[str, TaskMarks]
    """A group's score has several tasks."""
    weightings: frozenset[str]
    """These weightings reproduce the group's average: by `sample`, by `task`, or both."""


class MarkReader:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._choices = ChoiceReader(database.folder)
        self._keys = functools.cache(self._read_keys)

    def marks(self, row: Row) -> ScoreMarks | None:
        """Returns None unless the score can be made again from stored samples, as that of F1 or BLEU cannot."""
        same_metric = Filter(metrics=[row["metric"]], filters=[row["filter"]])
        members = scores.members(self._database, row, same_metric) if row["members"] else [row]
        tasks = [task for member in members if (task := self._task_marks(member))]
        if not tasks or len(tasks) < len(members):
            return None
        values = [task.row["value"] for task in tasks]
        averages = {"sample": np.average(values, weights=[len(task.keys) for task in tasks]), "task": np.mean(values)}
        weightings = frozenset(name for name, average in averages.items() if _is_same(float(average), row["value"]))
        return ScoreMarks({task.row["task"]: task for task in tasks}, weightings) if weightings else None

    def _task_marks(self, row: Row) -> TaskMarks | None:
        if not row["file"] or row["value"] is None:
            return None
        marks = self._read_marks(row)
        kept = [place for place, mark in enumerate(marks) if mark is not None]
        pairs = [_as_pair(marks[place]) for place in kept]
        if not pairs or None in pairs or row["n"] != len(pairs):
            return None
        values, sizes = np.array(pairs, dtype=float).T
        if (sizes < 0).any() or not sizes.sum():
            return None
        keys = self._keys(tuple(row["shards"]))
        is_pair = isinstance(marks[kept[0]], list)
        # The formula is known by its giving the stored score. A pair that is no sum of logs may be F1's labels.
        for link in (_perplexity, _bits) if is_pair else (_mean, _perplexity):
            task = TaskMarks(row, [keys[place] for place in kept], kept, values, sizes, link)
            if _is_same(task.value(), row["value"]) and not (is_pair and values.max() > 0):
                return task
        return None

    def _read_marks(self, row: Row) -> list[Any]:
        if row["metric"] in smooth.METRICS and (marks := self._choices.marks(row).get(row["metric"])):
            return [marks.get(place) for place in range(max(marks) + 1)]
        samples = sealed.read_marks(self._database.folder / row["file"])
        return [sample.get(row["filter"], {}).get("metrics", {}).get(row["metric"]) for sample in samples]

    def _read_keys(self, names: Sequence[str]) -> list[DocumentKey]:
        seen: Counter[str] = Counter()
        keys = []
        for doc in (doc for name in names for doc in shards.read_docs(self._database.folder, name)):
            seen[key := digest(plain(thaw(doc)))] += 1
            keys.append((key, seen[key] - 1))
        return keys


def _as_pair(mark: Any) -> tuple[float, float] | None:
    pair = mark if isinstance(mark, list) else [mark, 1]
    return (pair[0], pair[1]) if len(pair) == 2 and all(isinstance(number, int | float) for number in pair) else None


def _is_same(one: float, other: float | None) -> bool:
    return other is not None and math.isclose(one, other, rel_tol=1e-6, abs_tol=1e-9)
