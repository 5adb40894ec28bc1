"""Merges another store's results into this one, with their samples, tags, runs and suites."""

import contextlib
import functools
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from evalsweep.orchestrator.durable import durably
from evalsweep.orchestrator.store import (
    columns,
    packs,
    parquet,
    queries,
    records,
    renames,
    results,
    runs,
    shards,
    suites,
    training,
    upkeep,
)
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.records import Record
from evalsweep.orchestrator.store.responses import Scope
from evalsweep.orchestrator.text import label, listed
from evalsweep.tasks.errors import InputError

_FILE = re.compile(r"(results|shards)/[0-9a-f]+/[0-9a-f-]+\.(parquet|json)")


def merge(
    database: Database,
    folder: Path,
    model: str | None,
    tags: Sequence[str],
    on_error: Callable[[InputError], None],
    notice: Callable[[str], None],
) -> tuple[int, int]:
    """Returns how many results were added, and how many were here already. `model` renames the store's only model."""
    added = known = 0
    contested = []
    with contextlib.closing(Database(folder, untouched=True)) as source:
        ids = results.recorded(database)
        source_tags = results.tags_by_result(source)
        copied_run = functools.cache(lambda number: runs.copy(database, source, number))
        rows = sorted(upkeep.named(source, Filter(superseded=True), superseded_only=False), key=lambda row: row.id)
        renamed = _renaming(source, model)
        for old, new in renamed.items():
            if fresh := [row.record for row in rows if row.record not in ids]:
                renames.remember(database.folder, renames.Rename(old, new, fresh))
            if len(fresh) < len(rows):
                notice("--model names only the results that are new here. `evalsweep rename` names the others.")
        _copy_descriptions(source, database, renamed, {row.task_hash for row in rows})
        for row in rows:
            row.model, row.checkpoint = (renamed.get(name, name) for name in (row.model, row.checkpoint))
            if row.source and row.record not in ids:  # Both stores may have imported the same file.
                alike = results.find(database, Scope(row.fingerprint, row.engine_key))
                if same := [result.id for result in alike if result.task_hash == row.task_hash]:
                    ids[row.record] = same[0]
            if row.record in ids:
                known += 1
            else:
                try:
                    record = _fetch(folder, database.folder, row.record)
                except InputError as error:
                    on_error(error)
                    continue
                record = record.named_as(row)
                outdated = not row.is_current or results.has_newer(database, record, or_as_new=not record.sealed)
                if row.is_current and results.has_current(database, record):
                    contested.append(label(row.model, row.checkpoint, row.step))
                ids[row.record] = results.add(database, record, copied_run(row.run_id), outdated=outdated)
                added += 1
            results.tag(database, [ids[row.record]], [*source_tags.get(row.id, ()), *tags])
    if contested:
        notice(
            f"both stores have results for {listed(list(dict.fromkeys(contested)), 3)} on the same tasks. "
            "The older ones are superseded, and shown only by `scores --all`."
        )
    return added, known


def _renaming(source: Database, model: str | None) -> dict[str, str]:
    models = queries.models(source) if model else []
    if len(models) > 1:
        raise InputError(
            f"--model gives one name, and {source.folder} has {listed(models)}.",
            "Import it without --model, and then use `evalsweep rename`.",
        )
    return {old: model for old in models if model and old != model}


def _copy_descriptions(source: Database, database: Database, renamed: dict[str, str], task_hashes: set[str]) -> None:
    """Takes over what the other store says of its models, files and suites, where this one says nothing."""
    training.copy(database, source, renamed)
    for task_hash in task_hashes:
        if (further := columns.read(source.folder, task_hash)) and not columns.read(database.folder, task_hash):
            columns.write(database.folder, task_hash, further)
    for name in set(suites.names(source.folder)) - set(suites.names(database.folder)):
        with contextlib.suppress(InputError):
            if suite := suites.read(source.folder, name):
                suites.write(database.folder, suite)


def _fetch(source: Path, store: Path, name: str) -> Record:
    """Copies a result's files, and its record last, so that a rebuild never finds that without the others."""
    record = records.read(source, name)
    needed = [*(shards.path(Path(), shard).as_posix() for shard in record.task["shards"]), record.sealed or name, name]
    if record.name != name or not all(map(_FILE.fullmatch, needed)):
        raise InputError(f"{source / name} names files outside its store.", "Restore the file.")
    for file in needed:
        if packs.exists(store / file):
            continue
        if file.endswith(".parquet"):
            parquet.read(source / file)  # Raises if it is damaged.
        with packs.open_file(source / file) as original, durably(store / file) as copy:
            shutil.copyfileobj(original, copy)
        if (source / f"{file}.void").exists():
            records.void(store, file)
    return record
