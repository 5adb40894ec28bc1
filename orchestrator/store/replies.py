"""Keeps the responses to dialogues' requests, which are looked up one at a time, by their keys.

A checkpoint's stay in the table until a result's file has them. A judge has no results, so its stay for good.
"""

from collections.abc import Collection, Iterable
from dataclasses import asdict
from pathlib import Path

from evalsweep.orchestrator.store import responses
from evalsweep.orchestrator.store.database import Database, among
from evalsweep.orchestrator.store.responses import IN_SCOPE, Scope
from evalsweep.tasks.requests import Response

_FIELDS = ("key", "text", "finish_reason", "tokens")


def add(database: Database, run_id: int, scope: Scope, answers: Iterable[Response]) -> None:
    whose = {"fingerprint": scope.fingerprint, "engine_key": scope.engine_key, "run_id": run_id}
    rows = [whose | {name: fields[name] for name in _FIELDS} for fields in map(asdict, answers)]
    database.insert("replies", rows, "REPLACE")


def find(database: Database, scope: Scope, key: str) -> Response | None:
    query = f"SELECT {', '.join(_FIELDS)} FROM replies WHERE {IN_SCOPE} AND key = :key"
    rows = database.rows(query, scope._asdict() | {"key": key})
    return Response(**dict(zip(_FIELDS, rows[0], strict=True))) if rows else None


def drop(database: Database, scope: Scope, keys: Collection[str]) -> None:
    statement = f"DELETE FROM replies WHERE {IN_SCOPE} AND key {among('keys')}"
    database.change(statement, scope._asdict() | {"keys": list(keys)})


class Finder:
    """Finds responses in the table, or else in the results' files, each of which it reads once."""

    def __init__(self, database: Database, scope: Scope) -> None:
        self._database = database
        self._scope = scope
        self._files: set[Path] = set()
        self._sealed: dict[str, Response] = {}

    def find(self, key: str) -> Response | None:
        # The table comes first, since a response leaves it only after a file has it.
        if found := find(self._database, self._scope, key) or self._sealed.get(key):
            return found
        if new := [file for file in responses.files(self._database, self._scope) if file not in self._files]:
            self._files.update(new)
            self._sealed |= responses.texts_in(new)
        return self._sealed.get(key)
