"""Stores responses in the journal until their task has a result, and reads them from there or its sealed file."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, Table, and_, delete, select

from evalsweep.orchestrator.store import schema, sealed
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.schema import among
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Response

_AT_ONCE = 1000
_FIELDS = ("key", "text", "logprob", "is_greedy", "finish_reason", "tokens")


class Scope(NamedTuple):
    """Says whose responses and results are meant."""

    fingerprint: str
    engine_key: str
    since: int = 0
    """This is the first run that counts. A forced run disregards the earlier ones."""

    def covers(self, table: Table) -> ColumnElement[bool]:
        row = table.c
        return and_(row.fingerprint == self.fingerprint, row.engine_key == self.engine_key, row.run_id >= self.since)


def journal(database: Database, run_id: int, batches: Iterable[tuple[Scope, Sequence[Response]]]) -> None:
    rows = [
        (
            *scope[:2],
            run_id,
            response.key,
            response.text,
            response.logprob,
            response.is_greedy,
            response.finish_reason,
            response.tokens,
        )
        for scope, responses in batches
        for response in responses
    ]
    head = f"INSERT INTO journal (fingerprint, engine_key, run_id, {', '.join(_FIELDS)}) VALUES "
    with database.write() as connection:
        # Many rows to a statement: after each statement, the driver's busy threads would keep the GIL for a while.
        for start in range(0, len(rows), _AT_ONCE):
            chunk = rows[start : start + _AT_ONCE]
            places = ", ".join([f"({', '.join('?' * len(chunk[0]))})"] * len(chunk))
            connection.exec_driver_sql(head + places, tuple(value for row in chunk for value in row))


def drop_from_journal(connection: Connection, fingerprint: str, engine_key: str, keys: Iterable[str]) -> None:
    scope = Scope(fingerprint, engine_key).covers(schema.journal)
    connection.execute(delete(schema.journal).where(scope, among(schema.journal.c.key, keys)))


def read_keys(database: Database, scope: Scope) -> set[str]:
    """Returns the keys of the requests that have a response."""
    with database.read() as connection:
        keys: set[str] = set(connection.scalars(select(schema.journal.c.key).where(scope.covers(schema.journal))))
        files = _files(database, connection, scope)
    for file in files:
        # The responses of a damaged file are simply computed again.
        with contextlib.suppress(InputError):
            keys.update(sealed.read_keys(file))
    return keys


def read_responses(database: Database, scope: Scope, keys: set[str]) -> dict[str, Response]:
    """Returns the newest response to each request."""
    table = schema.journal
    query = select(*(table.c[name] for name in _FIELDS)).where(scope.covers(table), among(table.c.key, keys))
    # One transaction, since the driver moves responses from the journal to files meanwhile.
    with database.read() as connection:
        newest = {row[0]: Response(*row) for row in connection.execute(query.order_by(table.c.id))}
        files = _files(database, connection, scope)
    for file in files:
        if len(newest) == len(keys):
            break
        with contextlib.suppress(InputError):
            newest = {
                response.key: response for response in sealed.read_responses(file) if response.key in keys
            } | newest
    if len(newest) < len(keys):
        raise InputError(f"{len(keys) - len(newest):,} of its responses are no longer in the store.", "Run again.")
    return newest


def _files(database: Database, connection: Connection, scope: Scope) -> list[Path]:
    table = schema.sealed
    query = select(table.c.file).where(scope.covers(table)).order_by(table.c.id.desc())
    return [database.folder / file for file in connection.scalars(query)]
