"""Runs users' own SELECT statements, over views whose columns are a promise to them."""

import json
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.queries import SCORE_COLUMNS, SCORES_VIEW, Row
from evalsweep.tasks.errors import InputError

_SECONDS = ("total", "preparing", "hashing", "loading", "computing", "waiting")
_RUNS_VIEW = f"""
    SELECT id, state, host,
        strftime('%Y-%m-%dT%H:%M:%f+00:00', started_at, 'unixepoch') AS started_at,
        strftime('%Y-%m-%dT%H:%M:%f+00:00', updated_at, 'unixepoch') AS updated_at,
        json_extract(requests, '$.computed') AS requests_computed,
        json_extract(requests, '$.reused') AS requests_reused,
        json_extract(requests, '$.failed') AS requests_failed,
        json_extract(tokens, '$.computed') AS tokens_computed,
        {", ".join(f"json_extract(seconds, '$.{part}') AS seconds_{part}" for part in _SECONDS)},
        spec, versions, hardware, nodes, problems
    FROM main.runs"""
_SCORE_FIELDS = [*SCORE_COLUMNS, "run", "low", "high", "tokens", "flops"]
_SCORES_VIEW = f"""
    SELECT *,
        interval_end(0, metric, value, stderr, n) AS low, interval_end(1, metric, value, stderr, n) AS high,
        training_so_far(0, model, checkpoint, step) AS tokens, training_so_far(1, model, checkpoint, step) AS flops
    FROM ({SCORES_VIEW})"""
_OF_RESULT = ("model", "checkpoint", "step", "fingerprint", "engine_key", "task", "task_hash", "variant", "source")
SAMPLE_FIELDS = (
    "doc_id",
    "filter",
    "prompt",
    "target",
    "metrics",
    "responses",
    "filtered",
    "requests",
    "doc",
    "conversation",
    "verdicts",
)
_SAMPLES_VIEW = f"""
    SELECT {", ".join(f"results.{name}" for name in _OF_RESULT)},
        {", ".join(f"json_extract(sample.value, '$.{name}') AS {name}" for name in SAMPLE_FIELDS)},
        json_extract(sample.value, '$.metrics."' || scores.metric || '"') AS score
    FROM main.results
    JOIN main.scores ON scores.result_id = results.id AND scores.is_main
    JOIN main.sealed ON sealed.id = results.sealed_id
    JOIN main.tasks USING (task_hash)
    CROSS JOIN json_each(samples_of(sealed.file, tasks.shards, results.task_hash)) AS sample
    WHERE results.is_current"""
_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}


def select(
    database: Database, statement: str, functions: Mapping[str, Callable[..., Any]], further_scores: Sequence[Row]
) -> tuple[list[str], list[Any]]:
    """Returns the columns' names, and the rows. The database is good for nothing else afterwards.

    The views call the `functions`, and `scores` also shows the `further_scores`.
    """
    for name, function in functions.items():
        database.sqlite.create_function(name, -1, function, deterministic=True)
    views = {"scores": _SCORES_VIEW, "samples": _SAMPLES_VIEW, "runs": _RUNS_VIEW}
    if further_scores:
        _hold(database, further_scores)
        views["scores"] += " UNION ALL SELECT * FROM temp.further_scores"
    # Temporary views hide the tables of the same names, and need no migration when those change.
    for name, view in views.items():
        database.rows(f"CREATE TEMP VIEW {name} AS {view}")
    tables = {name for (name,) in database.rows("SELECT name FROM main.sqlite_master WHERE type = 'table'")}
    # A table-valued function declares itself on its first use, which would count as writing.
    database.rows("SELECT * FROM json_each('[]'), json_tree('[]')")
    database.rows("PRAGMA query_only = ON")

    def allow(action: int, table: str | None, column: str | None, schema: str | None, view: str | None) -> int:
        internal = action == sqlite3.SQLITE_READ and schema == "main" and table in tables and column and not view
        return sqlite3.SQLITE_OK if action in _READING and not internal else sqlite3.SQLITE_DENY

    database.sqlite.set_authorizer(allow)
    database.sqlite.set_progress_handler(lambda: 0, 100_000)  # Gives Python a chance to see Ctrl-C.
    remedy = "Give one SELECT over the views scores, samples and runs. `SELECT * FROM scores LIMIT 1` shows columns."
    try:
        cursor = database.sqlite.execute(statement)
        rows = cursor.fetchall()
    except (sqlite3.Error, ValueError) as error:
        if str(error) == "interrupted":
            raise KeyboardInterrupt from None
        hint = ' Write the column limit as "limit".' if 'near "limit"' in str(error) else ""
        raise InputError(f"the query cannot be run: {str(error).rstrip('.')}.", f"{remedy}{hint}") from None
    if cursor.description is None:
        raise InputError("the query is empty.", remedy)
    names: list[str] = []
    for name, *_ in cursor.description:
        while name in names:  # As JSON, one of two columns of the same name would be lost.
            name += "_"
        names.append(name)
    return names, rows


def _hold(database: Database, rows: Sequence[Row]) -> None:
    def cell(value: Any) -> Any:
        return json.dumps(value) if isinstance(value, dict | list) else value

    database.rows(f"CREATE TEMP TABLE further_scores ({', '.join(map(json.dumps, _SCORE_FIELDS))})")
    insert = f"INSERT INTO temp.further_scores VALUES ({', '.join('?' * len(_SCORE_FIELDS))})"
    with database.read():
        database.sqlite.executemany(insert, ([cell(row[name]) for name in _SCORE_FIELDS] for row in rows))
