"""Adds results, and finds those that a run can reuse. A result's scores are never changed."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from evalsweep.orchestrator.store import tags
from evalsweep.orchestrator.store.database import Database, among, equal
from evalsweep.orchestrator.store.records import Record
from evalsweep.orchestrator.store.responses import IN_SCOPE, Scope, drop_from_journal
from evalsweep.tasks.scores import Score, main_score

_SERIES = ("model", "checkpoint", "variant", "engine_key")
_IN_SERIES = equal(*_SERIES)
_COMPUTED = "results.source IS NULL"


class Stored(NamedTuple):
    id: int
    model: str
    checkpoint: str
    task_hash: str
    variant: str
    path: str
    is_current: bool


class Place(NamedTuple):
    model: str
    checkpoint: str
    step: int | None
    path: str


class Imported(NamedTuple):
    id: int
    model: str
    checkpoint: str
    step: int | None


class Past(NamedTuple):
    """Holds a result's keys, with what they were made from."""

    task: str
    fingerprint: str
    files: dict[str, str]
    engine_key: str
    engine: dict[str, Any]
    task_hash: str
    options: dict[str, Any]
    definition: str
    data: str | None


def find(database: Database, scope: Scope) -> list[Stored]:
    """Returns the results in the scope, newest first."""
    query = f"SELECT {', '.join(Stored._fields)} FROM results WHERE {IN_SCOPE} ORDER BY finished_at DESC"
    return [Stored(*row) for row in database.rows(query, scope._asdict())]


def has_task(database: Database, task: str) -> bool:
    return bool(database.value(f"SELECT 1 FROM results WHERE task = :task AND {_COMPUTED}", {"task": task}))


def has_engine(database: Database, model: str, engine_key: str) -> bool:
    return _latest(database, "path FROM results", model=model, engine_key=engine_key) is not None


def has_float32_of_first_release(database: Database, model: str) -> bool:
    query = f"""
        SELECT 1 FROM results JOIN engines USING (engine_key) JOIN runs ON runs.id = results.run_id
        WHERE model = :model AND {_COMPUTED}
            AND json_extract(settings, '$.dtype') = 'float32' AND json_extract(versions, '$.evalsweep') = '0.1.0'"""
    return bool(database.value(query, {"model": model}))


def engine_settings(database: Database) -> list[dict[str, Any]]:
    return list(map(json.loads, database.column("SELECT settings FROM engines")))


def imported(database: Database) -> dict[str, list[Imported]]:
    """Returns the results of other tools by their task hashes, which stand for their files' content."""
    by_hash: dict[str, list[Imported]] = {}
    query = f"SELECT task_hash, {', '.join(Imported._fields)} FROM results WHERE NOT {_COMPUTED}"
    for task_hash, *names in database.rows(query):
        by_hash.setdefault(task_hash, []).append(Imported(*names))
    return by_hash


def move_imported(database: Database, result: int, record: Record) -> None:
    """Gives an imported result the record's names, and the fingerprint that is made of them."""
    names = {name: record.result[name] for name in ("model", "checkpoint", "step", "path", "fingerprint")}
    with database.write():
        database.insert("fingerprints", [{"fingerprint": names["fingerprint"], "files": {}}], "INSERT OR IGNORE")
        _rename(database, [result], names)


def has_current(database: Database, record: Record) -> bool:
    return bool(database.value(f"SELECT 1 FROM results WHERE {_IN_SERIES} AND is_current", record.result))


def imported_paths(database: Database, model: str) -> list[str]:
    query = f"SELECT DISTINCT path FROM results WHERE model = :model AND NOT {_COMPUTED}"
    return database.column(query, {"model": model})


def latest_file(database: Database, task: str, variant: str) -> str | None:
    return _latest(database, "file FROM results JOIN sealed ON sealed.id = sealed_id", task=task, variant=variant)


def record_of(database: Database, task: str, task_hash: str) -> str | None:
    """Returns the record of the newest result of the task, for any checkpoint."""
    return _latest(database, "record FROM results", task=task, task_hash=task_hash)


def latest_path(database: Database, model: str) -> str | None:
    return _latest(database, "path FROM results", model=model)


def _latest(database: Database, selection: str, **wanted: str) -> str | None:
    query = f"SELECT {selection} WHERE {equal(*wanted)} AND {_COMPUTED} ORDER BY results.id DESC"
    value: str | None = database.value(query, wanted)
    return value


def history(database: Database, model: str, checkpoint: str) -> list[Past]:
    """Returns the checkpoint's results, newest first."""
    query = f"""
        SELECT task, fingerprint, files, engine_key, settings AS engine, task_hash, options, definition, data
        FROM results JOIN fingerprints USING (fingerprint) JOIN engines USING (engine_key) JOIN tasks USING (task_hash)
        WHERE {equal("model", "checkpoint")} AND {_COMPUTED} ORDER BY results.id DESC"""
    rows = database.objects(query, {"model": model, "checkpoint": checkpoint}, ("files", "engine", "options"))
    return [Past(**vars(row)) for row in rows]


def with_answers(
    database: Database, tasks: Sequence[str], model: str | None = None, checkpoint: str | None = None
) -> list[Any]:
    """Returns these tasks' results of checkpoints that were on disk, oldest first, with what their keys are made of."""
    named = f"AND {equal('model', 'checkpoint')}" if model else ""
    query = f"""
        SELECT model, checkpoint, step, path, results.fingerprint, files, results.engine_key, settings AS engine,
            task_hash, variant, prompting, file
        FROM results JOIN fingerprints USING (fingerprint) JOIN engines USING (engine_key) JOIN tasks USING (task_hash)
        JOIN sealed ON sealed.id = sealed_id
        WHERE task {among("tasks")} AND path LIKE '/%' AND {_COMPUTED} {named} ORDER BY results.id"""
    return database.objects(query, {"tasks": tasks, "model": model, "checkpoint": checkpoint}, ("files", "engine"))


def read(database: Database, result: int) -> tuple[list[Score], int, int, str | None, int | None]:
    """Returns a result's scores, its counts of truncated and capped samples, its file, and its unparsed calls."""
    of_scores = "SELECT metric, filter, value, stderr, n, higher_is_better FROM scores WHERE result_id = :id"
    of_result = "SELECT truncated, capped, file, unparsed FROM results LEFT JOIN sealed ON sealed.id = sealed_id"
    with database.read():
        rows = database.rows(f"{of_scores} ORDER BY position", {"id": result})
        ((truncated, capped, file, unparsed),) = database.rows(f"{of_result} WHERE results.id = :id", {"id": result})
    scores = [
        Score(metric, filter_name, value, stderr, n, None if direction is None else bool(direction))
        for metric, filter_name, value, stderr, n, direction in rows
    ]
    return scores, truncated, capped, file, unparsed


def recorded(database: Database) -> dict[str, int]:
    """Returns the ids of all results, by the names of their records."""
    return dict(database.rows("SELECT record, id FROM results"))


def has_newer(database: Database, record: Record, *, or_as_new: bool = False) -> bool:
    later = f"finished_at {'>=' if or_as_new else '>'} :finished_at"
    return bool(database.value(f"SELECT 1 FROM results WHERE {_IN_SERIES} AND {later} AND is_current", record.result))


def add(database: Database, record: Record, run: int, shards: Sequence[str] = (), *, outdated: bool = False) -> int:
    """Commits a result, and drops from the journal the responses to these shards, which its sealed file now holds.

    It supersedes the others of its series, unless it is `outdated`.
    """
    result = record.result
    parents = {
        "fingerprints": {"fingerprint": result["fingerprint"], "files": record.files},
        "engines": {"engine_key": result["engine_key"], "engine": record.engine["engine"], "settings": record.engine},
        "tasks": {"task_hash": result["task_hash"], **record.task},
    }
    with database.write():
        for table, row in parents.items():
            database.insert(table, [row], "INSERT OR IGNORE")
        if shards:
            drop_from_journal(database, Scope(result["fingerprint"], result["engine_key"]), shards)
        if not outdated:
            series = {name: result[name] for name in _SERIES}
            database.change(f"UPDATE results SET is_current = 0 WHERE {_IN_SERIES}", series)
        links = {"record": record.name, "is_current": not outdated, "run_id": run} | _link_file(database, record, run)
        added = database.insert("results", [result | links])
        main = main_score(record.scores) if record.scores else None
        scores = [
            {"result_id": added, "position": place, "is_main": score is main, **asdict(score)}
            for place, score in enumerate(record.scores)
        ]
        database.insert("scores", scores)
    return added


def _link_file(database: Database, record: Record, run: int) -> dict[str, int]:
    """Lists the record's sealed file. If that is listed already, the result is a copy of the first that has it."""
    if not record.sealed:
        return {}
    row = {name: record.result[name] for name in ("fingerprint", "engine_key")} | {"file": record.sealed, "run_id": run}
    if (known := database.value(f"SELECT id FROM sealed WHERE {equal('fingerprint', 'file')}", row)) is None:
        return {"sealed_id": database.insert("sealed", [row])}
    first = f"SELECT min(id) FROM results WHERE {equal('fingerprint', 'sealed_id')}"
    return {"sealed_id": known, "copy_of": database.value(first, row | {"sealed_id": known})}


def tag(database: Database, ids: Iterable[int], names: Sequence[str]) -> None:
    tags.add(database, list(ids), names)


def tags_by_result(database: Database) -> dict[int, list[str]]:
    by_result: dict[int, list[str]] = {}
    for result, name in database.rows("SELECT result_id, tag FROM tags"):
        by_result.setdefault(result, []).append(name)
    return by_result


def make_current(database: Database, result: int, path: str) -> None:
    """Shows this result again, when earlier weights or settings have come back or the checkpoint has moved."""
    series = ", ".join(_SERIES)
    of_series = f"({series}) = (SELECT {series} FROM results WHERE id = :id)"
    with database.write():
        database.change(f"UPDATE results SET is_current = (id = :id) WHERE {of_series}", {"id": result})
        database.change("UPDATE results SET path = :path WHERE id = :id", {"id": result, "path": path})


def paths(database: Database) -> list[str]:
    """Returns the paths of the checkpoints that have computed results."""
    return database.column(f"SELECT DISTINCT path FROM results WHERE {_COMPUTED}")


def places(database: Database, origin: str) -> list[Place]:
    """Returns the names of the computed results whose paths begin so."""
    begins = "substr(path, 1, length(:origin)) = :origin"
    query = f"SELECT DISTINCT {', '.join(Place._fields)} FROM results WHERE {begins} AND {_COMPUTED}"
    return [Place(*row) for row in database.rows(query, {"origin": origin})]


def move(database: Database, old: Place, new: Place) -> None:
    """Gives a checkpoint's computed results another model, name or step."""
    at_old = f"SELECT id FROM results WHERE {equal('model', 'checkpoint', 'path')} AND {_COMPUTED}"
    with database.write():
        _rename(database, database.column(at_old, old._asdict()), new._asdict())
        database.change(f"DELETE FROM sightings WHERE {equal('path', 'model')}", old._asdict())


def rename_checkpoint(database: Database, old: tuple[str, str], new: tuple[str, str]) -> None:
    """Gives all of a checkpoint's results another model and name."""
    names = ("model", "checkpoint")
    ids = database.column(f"SELECT id FROM results WHERE {equal(*names)}", dict(zip(names, old, strict=True)))
    _rename(database, ids, dict(zip(names, new, strict=True)))


def _rename(database: Database, ids: Sequence[int], names: Mapping[str, Any]) -> None:
    """Renames results. Each series that they leave or join still has one current result."""
    pairs = database.rows(f"SELECT DISTINCT model, checkpoint FROM results WHERE id {among('ids')}", {"ids": ids})
    assignments = ", ".join(map(equal, names))
    database.change(f"UPDATE results SET {assignments} WHERE id {among('ids')}", {**names, "ids": ids})
    of_checkpoint = equal("model", "checkpoint")
    ranked = f"SELECT id, {', '.join(_SERIES)} FROM results WHERE {of_checkpoint} ORDER BY is_current, finished_at, id"
    for model, checkpoint in {*pairs, (names["model"], names["checkpoint"])}:
        named = {"model": model, "checkpoint": checkpoint}
        current = {tuple(key): result for result, *key in database.rows(ranked, named)}
        marking = f"UPDATE results SET is_current = id {among('ids')} WHERE {of_checkpoint}"
        database.change(marking, named | {"ids": list(current.values())})
