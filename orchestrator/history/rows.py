"""The rows that the query commands print, and that `Store` returns."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from evalsweep.orchestrator import ranges
from evalsweep.orchestrator.store import queries
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.tasks.errors import InputError

Patterns = str | Sequence[str]


def make_filter(
    *,
    model: Patterns = (),
    checkpoint: Patterns = (),
    task: Patterns = (),
    metric: Patterns = (),
    filter: Patterns = (),
    engine: Patterns = (),
    variant: Patterns = (),
    tag: Patterns = (),
    steps: Any = None,
    since: Any = None,
    until: Any = None,
    superseded: bool = False,
) -> Filter:
    def listed(patterns: Patterns) -> Sequence[str]:
        return [patterns] if isinstance(patterns, str) else patterns

    def parsed(name: str, value: Any, parse: Callable[[Any], Any]) -> Any:
        try:
            return None if value is None else parse(value)
        except ValueError as error:
            raise InputError(f"{name} cannot be {value!r}.", f"{str(error)[0].upper()}{str(error)[1:]}.") from None

    return Filter(
        listed(model),
        listed(checkpoint),
        listed(task),
        superseded,
        listed(metric),
        listed(filter),
        listed(engine),
        listed(variant),
        listed(tag),
        steps=parsed("steps", steps, ranges.steps),
        since=parsed("since", since, ranges.moment),
        until=parsed("until", until, lambda text: ranges.moment(text, is_end=True)),
    )


def reading(store: Path, read: Callable[[Database], Any]) -> Iterator[Row]:
    """A store that no run has made yet is empty, and reading does not make it."""
    if Database.exists(store):
        with contextlib.closing(Database(store)) as database:
            yield from read(database)


def score_rows(store: Path, wanted: Filter, *, main: bool = False) -> list[Row]:
    return list(reading(store, lambda database: queries.scores(database, wanted, main=main)))


def run_rows(store: Path, last: int | None = None) -> list[Row]:
    from evalsweep.orchestrator.store import runs, sightings

    def read(database: Database) -> Iterator[Row]:
        gaps = sightings.gaps(database)
        for run in runs.read(database, last):
            own = gaps.get(run["id"], [])
            yield run | {"gaps": [gap for gap in own if gap["state"] == "lost" or run["state"] != "running"]}

    return list(reading(store, read))


def as_table(rows: Sequence[Row], columns: Mapping[str, type]) -> Any:
    """An Arrow table, with the nested fields as JSON text."""
    import pyarrow as pa

    types = {str: pa.large_string(), object: pa.large_string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
    cells = [[json.dumps(row[name]) if kind is object else row[name] for row in rows] for name, kind in columns.items()]
    return pa.table(cells, schema=pa.schema([(name, types[kind]) for name, kind in columns.items()]))
