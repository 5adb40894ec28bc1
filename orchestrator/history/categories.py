"""Splits scores by a field of their documents, such as a subject or a difficulty."""

import functools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from evalsweep.orchestrator.checkpoints.numbering import natural_order
from evalsweep.orchestrator.history import intervals
from evalsweep.orchestrator.history.marks import MarkReader, TaskMarks
from evalsweep.orchestrator.store import columns, shards
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.queries import Row
from evalsweep.orchestrator.text import listed
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.samples import thaw
from evalsweep.tasks.scores import plain

_ABSENT = object()


def split(database: Database, rows: Sequence[Row], field: str, notice: Callable[[str], None]) -> list[Row]:
    """Returns a row for each score and category. A group's or a suite's samples are pooled, each counting alike."""
    reader, fields = MarkReader(database), _Fields(database, field)
    found, unmarked, lacking = [], set[str](), set[str]()
    for row in rows:
        parts = [reader.marks(part) for _, part in row.get("parts", [(1, row)])]
        if not all(parts):
            unmarked.add(f"{row['task']}'s {row['metric']}")
            continue
        tasks = [task for part in parts if part for task in part.tasks.values()]
        if of_score := list(_by_category(tasks, fields)):
            lacking.update(task.row["task"] for task in tasks if not fields.of(task))
            # Chance is known for a whole task, and not for a part of it.
            metric = row["metric"].removeprefix("scaled ")
            for score in of_score:
                low, high = intervals.interval(metric, score["value"], score["stderr"], score["n"])
                found.append(row | score | {"metric": metric, "low": low, "high": high})
        else:
            lacking.add(row["task"])
    if lacking and not found:
        raise InputError(
            f"the documents of {listed(sorted(lacking), 3)} have no field '{field}'.",
            f"They have {listed(sorted(fields.seen), 12)}. A rerun of its sweep keeps a file's further columns.",
        )
    if lacking:
        notice(f"left out, since their documents have no field '{field}': {listed(sorted(lacking))}.")
    if unmarked:
        notice(f"left out, since they have no score per sample: {listed(sorted(unmarked))}.")
    return found


class _Fields:
    def __init__(self, database: Database, field: str) -> None:
        self._store = database.folder
        self._field = field
        self.seen: set[str] = set()
        self._categories = functools.cache(self._read)

    def of(self, task: TaskMarks) -> list[list[str | None]] | None:
        return self._categories(task.row["task_hash"], tuple(task.row["shards"]))

    def _read(self, task_hash: str, names: Sequence[str]) -> list[list[str | None]] | None:
        """Returns each sample's categories, of which a list has several. It is None if no document has the field."""
        further = columns.read(self._store, task_hash)
        docs = (plain(thaw(doc)) for name in names for doc in shards.read_docs(self._store, name))
        values = [self._value(columns.of_document(further, place, doc)) for place, doc in enumerate(docs)]
        if all(value is _ABSENT for value in values):
            return None
        return [
            list(dict.fromkeys(map(_named, value if isinstance(value, list) and value else [value])))
            for value in values
        ]

    def _value(self, doc: Any) -> Any:
        """Follows a name such as `metadata.level`. Its case matters only where two fields differ in nothing else."""
        self.seen.update(doc if isinstance(doc, dict) else ())
        is_own = isinstance(doc, dict) and self._field.lower() in map(str.lower, doc)
        for part in [self._field] if is_own else self._field.split("."):
            alike = [name for name in doc if name.lower() == part.lower()] if isinstance(doc, dict) else []
            if not alike:
                return _ABSENT
            doc = doc[part if part in alike else alike[0]]
        return doc


def _named(value: Any) -> str | None:
    if value is _ABSENT or value in (None, "", []):
        return None
    return value.strip() if isinstance(value, str) else json.dumps(value)


def _by_category(tasks: Sequence[TaskMarks], fields: _Fields) -> Iterator[Row]:
    places: dict[str | None, list[tuple[float, float]]] = defaultdict(list)
    for task in tasks:
        categories = fields.of(task)
        for place, *pair in zip(task.places, task.marks, task.sizes, strict=True) if categories else ():
            for category in categories[place] if categories else ():
                places[category].append((pair[0], pair[1]))
    if len({task.link for task in tasks}) > 1:
        return
    for category in sorted(places, key=lambda name: (name is None, natural_order(name or ""))):
        marks, sizes = np.array(places[category]).T
        if not sizes.sum():
            continue
        pooled, n = TaskMarks(tasks[0].row, [], [], marks, sizes, tasks[0].link), len(marks)
        value = pooled.value()
        stderr = float(pooled.shares().std(ddof=1)) / math.sqrt(n) * (value if pooled.is_log else 1) if n > 1 else None
        yield {"category": category, "value": value, "stderr": stderr, "n": n}
