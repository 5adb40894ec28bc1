"""Renames a model, and remembers that in `renames.json`, so that neither a rerun nor a rebuild brings the name back."""

import contextlib
import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from evalsweep.orchestrator.durable import durably
from evalsweep.orchestrator.store import results
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.records import Record

_FILE = "renames.json"


class Rename(NamedTuple):
    old: str
    new: str
    paths: Collection[str]
    """The model's checkpoints, or its records, had these paths. Another run with the old name is not renamed."""


def read(store: Path) -> list[Rename]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return [Rename(old, new, frozenset(paths)) for old, new, paths in json.loads((store / _FILE).read_bytes())]
    return []


def applied(renames: Sequence[Rename], model: str, checkpoint: str, origin: str) -> tuple[str, str]:
    """Returns a checkpoint's model and name of today. `origin` is its path, or that of its run."""
    for old, new, paths in renames:
        if model == old and (origin in paths or any(path.startswith((f"{origin}/", f"{origin}@")) for path in paths)):
            model, checkpoint = new, new if checkpoint == old else checkpoint
    return model, checkpoint


def of_record(renames: Sequence[Rename], record: Record) -> Record:
    """Returns the record with its names of today."""
    for old, new, paths in renames:
        if record.result["model"] == old and (record.name in paths or record.result["path"] in paths):
            checkpoint = new if record.result["checkpoint"] == old else record.result["checkpoint"]
            record = replace(record, result=record.result | {"model": new, "checkpoint": checkpoint})
    return record


def remember(store: Path, rename: Rename) -> None:
    listed = [(old, new, sorted(paths)) for old, new, paths in (*read(store), rename)]
    with durably(store / _FILE) as stream:
        stream.write(json.dumps(listed).encode())


def checkpoints_of(database: Database, model: str) -> list[str]:
    query = (
        "SELECT checkpoint FROM results WHERE model = :model UNION SELECT checkpoint FROM diverged WHERE model = :model"
    )
    return database.column(query, {"model": model})


def rename(database: Database, old: str, new: str) -> None:
    names = {"old": old, "new": new}
    paths = "SELECT path FROM results WHERE model = :old UNION SELECT path FROM sightings WHERE model = :old"
    with database.write():
        # The file comes first. If only it is written, the next run stores the results under the new name too.
        remember(database.folder, Rename(old, new, database.column(paths, names)))
        for checkpoint in checkpoints_of(database, old):
            results.rename_checkpoint(database, (old, checkpoint), (new, new if checkpoint == old else checkpoint))
        for table in ("sightings", "copies", "positions", "diverged"):
            renamed = "model = :new, checkpoint = iif(checkpoint = :old, :new, checkpoint)"
            database.change(f"UPDATE OR REPLACE {table} SET {renamed} WHERE model = :old", names)
        database.change("UPDATE OR REPLACE models SET model = :new WHERE model = :old", names)
