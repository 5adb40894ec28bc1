"""Records the checkpoints that runs have seen, so that one which is deleted before its turn leaves a trace."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.store.database import Database, equal
from evalsweep.orchestrator.store.named import NamedCheckpoint


def see(database: Database, run: int, checkpoints: Iterable[NamedCheckpoint]) -> None:
    status = {"done": False, "run_id": run}
    rows = [
        {"model": seen.model, "checkpoint": seen.name, "step": seen.step, "path": seen.path} | status
        for seen in checkpoints
    ]
    database.insert("sightings", rows, "REPLACE")


def finish(database: Database, checkpoints: Collection[NamedCheckpoint]) -> None:
    if checkpoints:
        with database.write():
            for checkpoint in checkpoints:
                named = {"model": checkpoint.model, "checkpoint": checkpoint.name}
                database.change(f"UPDATE sightings SET done = 1 WHERE {equal(*named)}", named)


def forget(database: Database, checkpoint: NamedCheckpoint) -> None:
    database.change("DELETE FROM sightings WHERE path = :path", {"path": checkpoint.path})


def gaps(database: Database) -> dict[int, list[dict[str, Any]]]:
    """Returns, for each run, the checkpoints that it was the last to see and that lack a result."""
    with database.read():
        rows = database.objects("SELECT * FROM sightings WHERE NOT done ORDER BY model, step NULLS LAST")
        kept = database.rows("SELECT path, folder FROM copies")
    copied = {path for path, folder in kept if Path(folder).is_dir()}
    by_run: dict[int, list[dict[str, Any]]] = {}
    for row in rows:
        lost = Path(row.path).is_absolute() and not os.path.exists(row.path) and row.path not in copied  # noqa: PTH110
        gap = {"model": row.model, "checkpoint": row.checkpoint, "step": row.step, "path": row.path}
        by_run.setdefault(row.run_id, []).append(gap | {"state": "lost" if lost else "unfinished"})
    return by_run
