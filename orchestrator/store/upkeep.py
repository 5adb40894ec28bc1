"""Answers what `doctor` and `gc` ask of the database."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from sqlalchemy import delete, func, select, text, update

from evalsweep.orchestrator.store import schema
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter, Where
from evalsweep.orchestrator.store.schema import among, digests, results, scores, sealed, tasks


def faults(database: Database) -> list[str]:
    with database.read() as connection:
        damage = [line for line in connection.exec_driver_sql("PRAGMA integrity_check(5)").scalars() if line != "ok"]
        dangling = connection.exec_driver_sql("PRAGMA foreign_key_check").first()
    return damage + ([f"a row of {dangling[0]} refers to one of {dangling[2]} that is missing"] if dangling else [])


def sealed_files(database: Database) -> list[str]:
    with database.read() as connection:
        return list(connection.scalars(select(sealed.c.file)))


def shards_in_use(database: Database, without: Collection[int] = ()) -> set[str]:
    """Returns the shards that results use, leaving out the results with these ids."""
    used = select(results.c.task_hash).where(~among(results.c.id, without))
    with database.read() as connection:
        lists = connection.scalars(select(tasks.c.shards).where(tasks.c.task_hash.in_(used)))
        return {shard for shards in lists for shard in shards}


def named(database: Database, wanted: Filter, *, superseded_only: bool) -> Sequence[Any]:
    """Returns the wanted results, each with its sealed file."""
    where = Where(wanted)
    conditions: list[Any] = [*map(text, where.results()), *([~results.c.is_current] if superseded_only else [])]
    query = select(results, sealed.c.file).outerjoin(sealed, results.c.sealed_id == sealed.c.id).where(*conditions)
    with database.read() as connection:
        return connection.execute(query.order_by(results.c.model, results.c.step, results.c.id), where.parameters).all()


def files_in_use(database: Database, without: Collection[int]) -> set[str]:
    query = select(sealed.c.file).join(results, results.c.sealed_id == sealed.c.id).where(~among(results.c.id, without))
    with database.read() as connection:
        return set(connection.scalars(query))


def remove(database: Database, ids: Collection[int]) -> None:
    """Deletes results. Where one was current, the newest that it superseded takes its place."""
    row = results.c
    series = [results.c[name] for name in ("model", "checkpoint", "variant", "engine_key")]
    with database.write() as connection:
        connection.execute(update(results).where(among(row.copy_of, ids)).values(copy_of=None))
        for table in (scores, schema.tags):
            connection.execute(delete(table).where(among(table.c.result_id, ids)))
        connection.execute(delete(results).where(among(row.id, ids)))
        connection.execute(delete(sealed).where(sealed.c.id.not_in(select(row.sealed_id).where(row.sealed_id > 0))))
        heirs = select(func.max(row.id)).group_by(*series).having(func.max(row.is_current) == 0)
        connection.execute(update(results).where(row.id.in_(heirs.correlate(None))).values(is_current=True))
        for table in (tasks, schema.fingerprints, schema.engines):
            (key,) = table.primary_key
            connection.execute(delete(table).where(key.not_in(select(row[key.name]))))


def forget_absent_files(database: Database) -> None:
    with database.read() as connection:
        files = list(connection.scalars(select(digests.c.file)))
    absent = [file for file in files if Path(file).is_absolute() and not os.path.exists(file)]  # noqa: PTH110
    with database.write() as connection:
        connection.execute(delete(digests).where(among(digests.c.file, absent)))
