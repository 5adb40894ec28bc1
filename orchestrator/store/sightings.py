"""Records the checkpoints that runs have seen, so that one which is deleted before its turn leaves a trace."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from sqlalchemy import bindparam, delete, insert, select, update

from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.named import NamedCheckpoint
from evalsweep.orchestrator.store.schema import copies, sightings


def see(database: Database, run: int, checkpoints: Iterable[NamedCheckpoint]) -> None:
    status = {"done": False, "run_id": run}
    rows = [
        {"model": seen.model, "checkpoint": seen.name, "step": seen.step, "path": seen.path} | status
        for seen in checkpoints
    ]
    if rows:
        with database.write() as connection:
            connection.execute(insert(sightings).prefix_with("OR REPLACE"), rows)


def finish(database: Database, checkpoints: Collection[NamedCheckpoint]) -> None:
    if checkpoints:
        named = sightings.c.model == bindparam("of"), sightings.c.checkpoint == bindparam("name")
        rows = [{"of": checkpoint.model, "name": checkpoint.name} for checkpoint in checkpoints]
        with database.write() as connection:
            connection.execute(update(sightings).where(*named).values(done=True), rows)


def forget(database: Database, checkpoint: NamedCheckpoint) -> None:
    with database.write() as connection:
        connection.execute(delete(sightings).where(sightings.c.path == checkpoint.path))


def gaps(database: Database) -> dict[int, list[dict[str, Any]]]:
    """Returns, for each run, the checkpoints that it was the last to see and that lack a result."""
    query = select(sightings).where(~sightings.c.done).order_by(sightings.c.model, sightings.c.step.nulls_last())
    with database.read() as connection:
        rows = connection.execute(query).all()
        kept = connection.execute(select(copies.c.path, copies.c.folder)).all()
    copied = {path for path, folder in kept if Path(folder).is_dir()}
    by_run: dict[int, list[dict[str, Any]]] = {}
    for row in rows:
        lost = Path(row.path).is_absolute() and not os.path.exists(row.path) and row.path not in copied  # noqa: PTH110
        gap = {"model": row.model, "checkpoint": row.checkpoint, "step": row.step, "path": row.path}
        by_run.setdefault(row.run_id, []).append(gap | {"state": "lost" if lost else "unfinished"})
    return by_run
