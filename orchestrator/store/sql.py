"""Runs users' own SELECT statements, over views whose columns are a promise to them."""

import sqlite3
from typing import Any

from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.queries import SCORES_VIEW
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
_VIEWS = {"scores": SCORES_VIEW, "runs": _RUNS_VIEW}
_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}


def select(database: Database, statement: str) -> tuple[list[str], list[Any]]:
    """Returns the columns' names, and the rows. The database is good for nothing else afterwards."""
    # Temporary views hide the tables of the same names, and need no migration when those change.
    for name, view in _VIEWS.items():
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
    remedy = f"Give one SELECT over the views {' and '.join(_VIEWS)}. `SELECT * FROM scores LIMIT 1` shows the columns."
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
