"""Answers what `doctor` and `gc` ask of the database."""

import json
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.store.database import Database, among
from evalsweep.orchestrator.store.filter import Filter, Where


def faults(database: Database) -> list[str]:
    damage = [line for line in database.column("PRAGMA integrity_check(5)") if line != "ok"]
    dangling = database.rows("PRAGMA foreign_key_check")[:1]
    return damage + [f"a row of {row[0]} refers to one of {row[2]} that is missing" for row in dangling]


def sealed_files(database: Database) -> list[str]:
    return database.column("SELECT file FROM sealed")


def shards_in_use(database: Database, without: Collection[int] = ()) -> set[str]:
    """Returns the shards that results use, leaving out the results with these ids."""
    query = f"SELECT shards FROM tasks WHERE task_hash IN (SELECT task_hash FROM results WHERE id NOT {among('ids')})"
    return {shard for shards in database.column(query, {"ids": list(without)}) for shard in json.loads(shards)}


def task_hashes(database: Database, without: Collection[int]) -> set[str]:
    query = f"SELECT DISTINCT task_hash FROM results WHERE id NOT {among('ids')}"
    return set(database.column(query, {"ids": list(without)}))


def named(database: Database, wanted: Filter, *, superseded_only: bool) -> Sequence[Any]:
    """Returns the wanted results, each with its sealed file."""
    where = Where(wanted)
    conditions = [*where.results(), "NOT is_current" if superseded_only else "true"]
    query = f"""
        SELECT results.*, file FROM results LEFT JOIN sealed ON sealed.id = sealed_id
        WHERE {" AND ".join(f"({condition})" for condition in conditions)} ORDER BY model, step, results.id"""
    return database.objects(query, where.parameters, ["options"])


def files_in_use(database: Database, without: Collection[int]) -> set[str]:
    query = f"SELECT file FROM sealed JOIN results ON sealed.id = sealed_id WHERE results.id NOT {among('ids')}"
    return set(database.column(query, {"ids": list(without)}))


def remove(database: Database, ids: Collection[int]) -> None:
    """Deletes results. Where one was current, the newest that it superseded takes its place."""
    heirs = "SELECT max(id) FROM results GROUP BY model, checkpoint, variant, engine_key HAVING NOT max(is_current)"
    with database.write():
        for statement in (
            f"UPDATE results SET copy_of = NULL WHERE copy_of {among('ids')}",
            f"DELETE FROM scores WHERE result_id {among('ids')}",
            f"DELETE FROM tags WHERE result_id {among('ids')}",
            f"DELETE FROM results WHERE id {among('ids')}",
            "DELETE FROM sealed WHERE id NOT IN (SELECT sealed_id FROM results WHERE sealed_id IS NOT NULL)",
            f"UPDATE results SET is_current = 1 WHERE id IN ({heirs})",
            "DELETE FROM tasks WHERE task_hash NOT IN (SELECT task_hash FROM results)",
            "DELETE FROM fingerprints WHERE fingerprint NOT IN (SELECT fingerprint FROM results)",
            "DELETE FROM engines WHERE engine_key NOT IN (SELECT engine_key FROM results)",
            "DELETE FROM derived WHERE key NOT IN (SELECT record FROM results UNION SELECT task_hash FROM results)",
        ):
            database.change(statement, {"ids": list(ids)})


def forget_absent_files(database: Database) -> None:
    files = database.column("SELECT file FROM digests")
    absent = [file for file in files if Path(file).is_absolute() and not os.path.exists(file)]  # noqa: PTH110
    database.change(f"DELETE FROM digests WHERE file {among('files')}", {"files": absent})
