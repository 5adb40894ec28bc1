"""Supplies what `evalsweep sql` shows beside the stored tables: intervals, axes, averages and samples."""

import json
import re
from collections.abc import Callable
from typing import Any

from evalsweep.orchestrator.history import intervals, samples, scores, smooth
from evalsweep.orchestrator.history.axes import Axes
from evalsweep.orchestrator.store import queries, sql, suites
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.tasks.errors import InputError


def select(database: Database, statement: str) -> tuple[list[str], list[Any]]:
    """Returns the columns' names, and the rows. The database is good for nothing else afterwards."""
    axes, faults = Axes(database, queries.models(database)), []

    def samples_of(file: str, shards: str, task_hash: str) -> str:
        """SQLite calls this only for the results that pass the query's conditions on them."""
        result = dict.fromkeys(samples.COLUMNS) | {"file": file, "shards": json.loads(shards), "task_hash": task_hash}
        try:
            rows = [row for _, row in samples.samples_of(database.folder, result)]
        except InputError as error:
            faults.append(error)
            raise
        return json.dumps([{name: row[name] for name in sql.SAMPLE_FIELDS} for row in rows])

    functions: dict[str, Callable[..., Any]] = {
        "interval_end": lambda end, *score: intervals.interval(*score)[end],
        "training_so_far": lambda kind, *place: axes.of(*place)[kind],
        "samples_of": samples_of,
    }
    try:
        return sql.select(database, statement, functions, _named_in(database, statement))
    except InputError as error:
        raise (faults[0] if faults else error) from None


def _named_in(database: Database, statement: str) -> list[Row]:
    """Returns the scores of the suites and of the smooth metrics that the statement names as text."""
    texts = re.findall(r"'([^']*)'", statement)
    metrics = smooth.named([text.replace("%", "*") for text in texts])
    named = [name for name in suites.names(database.folder) if name in texts]
    rows = scores.read(database, Filter(metrics=metrics)) if metrics else []
    rows = [row for row in rows if row["metric"] in metrics]
    if named:
        stored = {row["id"] for row in (*rows, *queries.scores(database, Filter(tasks=named)))}
        averages = scores.read(database, Filter(tasks=named, metrics=["*", *metrics] if metrics else ()))
        rows += [
            row
            for row in averages
            if row["id"] not in stored and (row["main"] or row["members"] or row["metric"] in metrics)
        ]
    return rows
