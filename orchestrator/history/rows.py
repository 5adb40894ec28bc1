"""Reads the rows that the query commands print, and that `Store` returns."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from evalsweep.orchestrator import ranges
from evalsweep.orchestrator.history import scores, series
from evalsweep.orchestrator.store import queries, store_folder
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.orchestrator.text import listed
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
    tokens_per_step: Any = None,
) -> Filter:
    def as_list(patterns: Patterns) -> Sequence[str]:
        return [patterns] if isinstance(patterns, str) else patterns

    def parsed(name: str, value: Any, parse: Callable[[Any], Any]) -> Any:
        try:
            return None if value is None else parse(value)
        except ValueError as error:
            raise InputError(f"{name} cannot be {value!r}.", f"{str(error)[0].upper()}{str(error)[1:]}.") from None

    return Filter(
        as_list(model),
        as_list(checkpoint),
        as_list(task),
        superseded,
        as_list(metric),
        as_list(filter),
        as_list(engine),
        as_list(variant),
        as_list(tag),
        steps=parsed("steps", steps, ranges.steps),
        since=parsed("since", since, ranges.moment),
        until=parsed("until", until, lambda text: ranges.moment(text, is_end=True)),
        tokens_per_step=parsed("tokens_per_step", tokens_per_step, ranges.tokens),
    )


def missing_store(path: str | os.PathLike[str] | None) -> InputError | None:
    """Returns why there is no store at the path that the user gave, or at the default one, and None if there is."""
    if Database.exists(folder := store_folder(path)):
        return None
    is_from_variable = not path and os.environ.get("EVALSWEEP_STORE")
    cause = f"there is no store at {folder}{', which $EVALSWEEP_STORE names' if is_from_variable else ''}."
    if folder.name.startswith("results.db") and Database.exists(folder.parent):
        return InputError(cause, f"A store is a folder, so name {folder.parent}.")
    if Database.exists(inner := folder / ".evalsweep"):
        return InputError(cause, f"There is one within it, so name {inner}.")
    if (folder / "shards").is_dir() and (folder / "results").is_dir():
        return InputError(cause, "Its results.db is missing: restore it with `evalsweep doctor --rebuild`.")
    return InputError(cause, "Name the folder that holds results.db, with --store or as Store(path).")


def open_store(path: str | os.PathLike[str] | None) -> contextlib.closing[Database]:
    """Opens a store that must exist, for a `with` statement."""
    if error := missing_store(path):
        raise error
    return contextlib.closing(Database(store_folder(path)))


def read_if_present(store: Path, read: Callable[[Database], Any]) -> Iterator[Row]:
    """Yields what `read` gives. A store that no run has made yet is empty, and reading does not make it."""
    if Database.exists(store):
        with contextlib.closing(Database(store)) as database:
            yield from read(database)


def check_model(database: Database, name: str) -> None:
    if name not in (models := queries.models(database)):
        raise InputError(f"there is no model {name}.", f"The models are {listed(models, 8) or 'none'}.")


def score_rows(
    database: Database, wanted: Filter, by: str | None, notice: Callable[[str], None], *, main: bool = False
) -> list[Row]:
    """`by` names a field of the documents, to split each score by."""
    reasons: list[str] = []
    rows = scores.read(database, wanted, main=main, notice=reasons.append)
    explained = [task for task in wanted.tasks if any(task in reason for reason in reasons)]
    for text in (
        *reasons,
        *scores.unmatched(wanted, [*rows, *(rows[0] | {"task": task} for task in explained if rows)]),
    ):
        notice(text)
    if not rows and set("".join([*wanted.tasks, *wanted.metrics])) & set("*?["):
        notice("a suite is read only by its exact name, and a smooth metric by a pattern that begins with answer_.")
    if by is None:
        return rows
    from evalsweep.orchestrator.history import categories

    return categories.split(database, rows if wanted.tasks else series.top_measures(rows), by, notice)


def run_rows(store: Path, last: int | None = None) -> list[Row]:
    from evalsweep.orchestrator.store import runs, sightings

    def read(database: Database) -> Iterator[Row]:
        gaps, verdicts = sightings.gaps(database), runs.verdicts(database)
        for run in runs.read(database, last):
            shown = [gap for gap in gaps.get(run["id"], []) if gap["state"] == "lost" or run["state"] != "running"]
            yield run | {"gaps": shown, "verdict": verdicts.get(run["id"])}

    return list(read_if_present(store, read))


def as_table(rows: Sequence[Row], columns: Mapping[str, type]) -> Any:
    """Returns an Arrow table, with the nested fields as JSON text."""
    import pyarrow as pa

    types = {str: pa.large_string(), object: pa.large_string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
    cells = [[json.dumps(row[name]) if kind is object else row[name] for row in rows] for name, kind in columns.items()]
    return pa.table(cells, schema=pa.schema([(name, types[kind]) for name, kind in columns.items()]))
