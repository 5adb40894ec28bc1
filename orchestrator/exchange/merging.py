"""Merges another store's results into this one, with their samples, tags and runs."""

import contextlib
import dataclasses
import functools
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from evalsweep.orchestrator.durable import durably
from evalsweep.orchestrator.store import parquet, records, results, runs, shards, upkeep
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.records import Record
from evalsweep.orchestrator.store.responses import Scope
from evalsweep.tasks.errors import InputError

_FILE = re.compile(r"(results|shards)/[0-9a-f]+/[0-9a-f-]+\.(parquet|json)")


def merge(database: Database, folder: Path, tags: Sequence[str], problem: Callable[[str], None]) -> tuple[int, int]:
    """Returns how many results were added, and how many were here already."""
    added = known = 0
    with contextlib.closing(Database(folder)) as source:
        ours, their_tags = results.recorded(database), results.tags_by_result(source)
        run = functools.cache(lambda number: runs.copy(database, source, number))
        for row in sorted(upkeep.named(source, Filter(superseded=True), superseded_only=False), key=lambda row: row.id):
            if row.source and row.record not in ours:  # Both stores may have imported the same file.
                alike = results.find(database, Scope(row.fingerprint, row.engine_key))
                if same := [own.id for own in alike if own.task_hash == row.task_hash]:
                    ours[row.record] = same[0]
            if row.record in ours:
                known += 1
            else:
                try:
                    record = _fetch(folder, database.folder, row.record)
                except InputError as error:
                    problem(str(error))
                    continue
                record = dataclasses.replace(record, result=record.result | {"path": row.path})
                outdated = not row.is_current or results.has_newer(database, record, or_as_new=not record.sealed)
                ours[row.record] = results.add(database, record, run(row.run_id), outdated=outdated)
                added += 1
            results.tag(database, [ours[row.record]], [*their_tags.get(row.id, ()), *tags])
    return added, known


def _fetch(source: Path, store: Path, name: str) -> Record:
    """Copies a result's files, and its record last, so that a rebuild never finds that without the others."""
    record = records.read(source, name)
    needed = [*(shards.path(Path(), own).as_posix() for own in record.task["shards"]), record.sealed or name, name]
    if record.name != name or not all(map(_FILE.fullmatch, needed)):
        raise InputError(f"{source / name} names files outside its store.", "Restore the file.")
    for own in needed:
        if (store / own).exists():
            continue
        if own.endswith(".parquet"):
            parquet.read(source / own)  # Raises if it is damaged.
        with (source / own).open("rb") as original, durably(store / own) as copy:
            shutil.copyfileobj(original, copy)
        if (source / f"{own}.void").exists():
            records.void(store, own)
    return record
