"""Shares checkpoints out among the drivers that use one store. The leases of a dead or silent driver lapse."""

import time
from typing import Any

from evalsweep.orchestrator.store.database import Database, equal
from evalsweep.orchestrator.store.runs import SILENCE_SECONDS, is_alive

Keys = tuple[str, str]
"""Holds a fingerprint and an engine key."""


def take(database: Database, run: int, keys: Keys) -> str | None:
    """Takes the lease, or returns which other run has it."""
    with database.write():
        if (holder := _held(database, run).get(keys)) is not None:
            return f"run {holder.id} on {holder.host}"
        database.insert("leases", [_row(run, keys)], "REPLACE")
    return None


def release(database: Database, run: int, keys: Keys) -> None:
    database.change(f"DELETE FROM leases WHERE {equal('fingerprint', 'engine_key', 'run_id')}", _row(run, keys))


def held_by_others(database: Database, run: int) -> set[Keys]:
    return set(_held(database, run))


def _row(run: int, keys: Keys) -> dict[str, Any]:
    return {"fingerprint": keys[0], "engine_key": keys[1], "run_id": run}


def _held(database: Database, run: int) -> dict[Keys, Any]:
    query = """
        SELECT fingerprint, engine_key, id, state, host, pid, started_at, updated_at
        FROM leases JOIN runs ON runs.id = run_id WHERE id != :run AND updated_at > :heard"""
    rows = database.objects(query, {"run": run, "heard": time.time() - SILENCE_SECONDS})
    return {(row.fingerprint, row.engine_key): row for row in rows if is_alive(row)}
