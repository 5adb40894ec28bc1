"""Restores results to the database from their records."""

import contextlib
import time
from dataclasses import dataclass, field
from pathlib import Path

from evalsweep.orchestrator.store import records, results, runs, upkeep
from evalsweep.orchestrator.store.database import Damaged, Database
from evalsweep.tasks.errors import InputError
from evalsweep.workers import devices


@dataclass(slots=True)
class Rebuilt:
    restored: int = 0
    unreadable: list[str] = field(default_factory=list)
    set_aside: Path | None = None
    """Where a damaged database was moved."""


def rebuild(store: Path) -> Rebuilt:
    """A sound database only gains the results that it lacks."""
    if not (store / "results").is_dir():
        raise InputError(f"{store} has no result files to rebuild from.", "Name the store with --store.")
    rebuilt = Rebuilt(set_aside=None if _is_sound(store) else _set_aside(store))
    with contextlib.closing(Database(store, create=True)) as database:
        known, found = results.recorded(database), []
        for name in records.names(store):
            try:
                found += [] if name in known else [records.read(store, name)]
            except InputError:
                rebuilt.unreadable.append(name)
        if found:
            run = runs.start(database, {}, devices.versions(), devices.hardware(), forced=False)
            for record in sorted(found, key=lambda own: (own.result["finished_at"], bool(own.task["members"]))):
                results.add(database, record, run, outdated=results.has_newer(database, record))
            runs.update(database, run, state="rebuilt")
    rebuilt.restored = len(found)
    return rebuilt


def _is_sound(store: Path) -> bool:
    try:
        with contextlib.closing(Database(store)) as database:
            runs.refuse_if_any_lives(database)
            return not upkeep.faults(database)
    except Damaged:
        return False


def _set_aside(store: Path) -> Path:
    aside = store / f"results.db.damaged-{time.strftime('%Y%m%d-%H%M%S')}"
    for suffix in ("-wal", "-shm", "-journal", ""):
        with contextlib.suppress(FileNotFoundError):
            (store / f"results.db{suffix}").rename(f"{aside}{suffix}")
    return aside
