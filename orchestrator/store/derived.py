"""Remembers what queries have worked out from a result's files, which never change."""

import contextlib
import json
from collections.abc import Collection, Mapping
from typing import Any

from evalsweep.orchestrator.store.database import Database, among
from evalsweep.tasks.errors import InputError


def recall(database: Database, kind: str, keys: Collection[str]) -> dict[str, Any]:
    query = f"SELECT key, value FROM derived WHERE kind = :kind AND key {among('keys')}"
    return {key: json.loads(value) for key, value in database.rows(query, {"kind": kind, "keys": list(keys)})}


def remember(database: Database, kind: str, values: Mapping[str, Any]) -> None:
    """A store that cannot be written simply has the work done again."""
    rows = [{"kind": kind, "key": key, "value": json.dumps(value)} for key, value in values.items()]
    with contextlib.suppress(InputError):
        database.insert("derived", rows, "REPLACE")
