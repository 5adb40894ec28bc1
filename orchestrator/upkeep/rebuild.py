"""Restores results to the database from their records."""

import contextlib
import time
from dataclasses import dataclass, field
from pathlib import Path

from evalsweep.orchestrator.store import packs, records, renames, results, runs, tags, upkeep
from evalsweep.orchestrator.store.database import Damaged, Database
from evalsweep.tasks.errors import InputError
from evalsweep.workers import devices


@dataclass(slots=True)
class Rebuilt:
    restored: int = 0
    unreadable: list[str] = field(default_factory=list)
    set_aside: Path | None = None
    """A damaged database was moved here."""


def rebuild(store: Path) -> Rebuilt:
    """Adds the results that the database lacks. A damaged database is first moved aside."""
    if not (store / "results").is_dir():
        raise InputError(f"{store} has no result files to rebuild from.", "Name the store with --store.")
    rebuilt = Rebuilt(set_aside=None if _is_sound(store) else _set_aside(store))
    with contextlib.closing(Database(store, create=True)) as database:
        recorded = results.recorded(database)
        rebuilt.unreadable += [pack.relative_to(store).as_posix() for pack in packs.damaged(records.folders(store))]
        missing, given = [], renames.read(store)
        for name in (name for name in records.names(store) if name not in recorded):
            try:
                missing.append(renames.of_record(given, records.read(store, name)))
            except InputError:
                rebuilt.unreadable.append(name)
        if missing:
            run = runs.start(database, {}, devices.versions(), devices.hardware(), forced=False)
            missing.sort(key=lambda record: (record.result["finished_at"], bool(record.task["members"])))
            for record in missing:
                results.add(database, record, run, outdated=results.has_newer(database, record))
            runs.update(database, run, state="rebuilt")
            tags.restore(database)
    rebuilt.restored = len(missing)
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
