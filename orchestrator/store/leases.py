"""Shares checkpoints out among the drivers that use one store. The leases of a dead or silent driver lapse."""

import time
from typing import Any

from sqlalchemy import Connection, delete, insert, select

from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.runs import SILENCE_SECONDS, is_alive
from evalsweep.orchestrator.store.schema import leases, runs

Keys = tuple[str, str]
"""Holds a fingerprint and an engine key."""


def take(database: Database, run: int, keys: Keys) -> str | None:
    """Takes the lease, or returns which other run has it."""
    with database.write() as connection:
        if (holder := _held(connection, run).get(keys)) is not None:
            return f"run {holder.id} on {holder.host}"
        row = {"fingerprint": keys[0], "engine_key": keys[1], "run_id": run}
        connection.execute(insert(leases).prefix_with("OR REPLACE"), row)
    return None


def release(database: Database, run: int, keys: Keys) -> None:
    held = leases.c.fingerprint == keys[0], leases.c.engine_key == keys[1], leases.c.run_id == run
    with database.write() as connection:
        connection.execute(delete(leases).where(*held))


def held_by_others(database: Database, run: int) -> set[Keys]:
    with database.read() as connection:
        return set(_held(connection, run))


def _held(connection: Connection, run: int) -> dict[Keys, Any]:
    query = select(leases.c.fingerprint, leases.c.engine_key, runs.c.id, runs.c.state, runs.c.host, runs.c.pid)
    query = query.add_columns(runs.c.started_at, runs.c.updated_at).select_from(leases.join(runs))
    rows = connection.execute(query.where(runs.c.id != run, runs.c.updated_at > time.time() - SILENCE_SECONDS))
    return {(row.fingerprint, row.engine_key): row for row in rows if is_alive(row)}
