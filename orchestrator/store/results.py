"""Adds results, and finds those that a run can reuse. A result's scores are never changed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, bindparam, delete, func, insert, select, update

from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.records import Record
from evalsweep.orchestrator.store.responses import Scope, drop_from_journal
from evalsweep.orchestrator.store.schema import (
    among,
    engines,
    fingerprints,
    results,
    runs,
    scores,
    sealed,
    sightings,
    tags,
    tasks,
)
from evalsweep.tasks.scores import Score, main_score

_SERIES = ("model", "checkpoint", "variant", "engine_key")
_NOT_IMPORTED = results.c.source.is_(None)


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


_FIND = (
    select(*(results.c[name] for name in Stored._fields))
    .where(results.c.fingerprint == bindparam("fingerprint"), results.c.engine_key == bindparam("engine_key"))
    .where(results.c.run_id >= bindparam("since"))
    .order_by(results.c.finished_at.desc())
)


def find(database: Database, scope: Scope) -> list[Stored]:
    """Returns the results in the scope, newest first."""
    with database.read() as connection:
        return [Stored(*row) for row in connection.execute(_FIND, scope._asdict())]


def has_task(database: Database, task: str) -> bool:
    with database.read() as connection:
        return connection.scalar(select(results.c.id).where(results.c.task == task, _NOT_IMPORTED).limit(1)) is not None


def has_engine(database: Database, model: str, engine_key: str) -> bool:
    query = select(results.c.path).where(results.c.model == model, results.c.engine_key == engine_key)
    return _latest(database, query) is not None


def has_float32_of_first_release(database: Database, model: str) -> bool:
    query = (
        select(results.c.path)
        .select_from(results.join(engines).join(runs, runs.c.id == results.c.run_id))
        .where(results.c.model == model, engines.c.settings["dtype"].as_string() == "float32")
        .where(runs.c.versions["evalsweep"].as_string() == "0.1.0")
    )
    return _latest(database, query) is not None


def engine_settings(database: Database) -> list[dict[str, Any]]:
    with database.read() as connection:
        return list(connection.scalars(select(engines.c.settings)))


def imported(database: Database) -> dict[str, list[Imported]]:
    """Returns the results of other tools by their task hashes, which stand for their files' content."""
    query = select(results.c.task_hash, *(results.c[name] for name in Imported._fields)).where(~_NOT_IMPORTED)
    by_hash: dict[str, list[Imported]] = {}
    with database.read() as connection:
        for task_hash, *names in connection.execute(query):
            by_hash.setdefault(task_hash, []).append(Imported(*names))
    return by_hash


def move_imported(database: Database, result: int, record: Record) -> None:
    """Gives an imported result the record's names, and the fingerprint that is made of them."""
    names = {name: record.result[name] for name in ("model", "checkpoint", "step", "path", "fingerprint")}
    with database.write() as connection:
        fingerprint = {"fingerprint": names["fingerprint"], "files": {}}
        connection.execute(insert(fingerprints).prefix_with("OR IGNORE"), fingerprint)
        _rename(connection, [result], names)


def has_current(database: Database, record: Record) -> bool:
    series = [results.c[name] == record.result[name] for name in _SERIES]
    with database.read() as connection:
        return connection.scalar(select(results.c.id).where(*series, results.c.is_current).limit(1)) is not None


def imported_paths(database: Database, model: str) -> list[str]:
    with database.read() as connection:
        return list(
            connection.scalars(select(results.c.path).where(results.c.model == model, ~_NOT_IMPORTED).distinct())
        )


def latest_file(database: Database, task: str, variant: str) -> str | None:
    query = select(sealed.c.file).join(results, results.c.sealed_id == sealed.c.id)
    return _latest(database, query.where(results.c.task == task, results.c.variant == variant))


def record_of(database: Database, task: str, task_hash: str) -> str | None:
    """Returns the record of the newest result of the task, for any checkpoint."""
    return _latest(database, select(results.c.record).where(results.c.task == task, results.c.task_hash == task_hash))


def latest_path(database: Database, model: str) -> str | None:
    return _latest(database, select(results.c.path).where(results.c.model == model))


def _latest(database: Database, query: Select[Any]) -> str | None:
    with database.read() as connection:
        value: str | None = connection.scalar(query.where(_NOT_IMPORTED).order_by(results.c.id.desc()).limit(1))
    return value


def history(database: Database, model: str, checkpoint: str) -> list[Past]:
    """Returns the checkpoint's results, newest first."""
    row = results.c
    query = (
        select(row.task, row.fingerprint, fingerprints.c.files, row.engine_key, engines.c.settings, row.task_hash)
        .add_columns(row.options, tasks.c.definition, tasks.c.data)
        .select_from(results.join(fingerprints).join(engines).join(tasks))
        .where(row.model == model, row.checkpoint == checkpoint, _NOT_IMPORTED)
        .order_by(row.id.desc())
    )
    with database.read() as connection:
        return [Past(*row) for row in connection.execute(query)]


def read(database: Database, result: int) -> tuple[list[Score], int, int, str | None]:
    """Returns a result's scores, how many of its samples were truncated and capped, and its sealed file."""
    query = select(results, sealed.c.file).outerjoin(sealed, results.c.sealed_id == sealed.c.id)
    with database.read() as connection:
        row = connection.execute(query.where(results.c.id == result)).one()
        return _scores(connection, result), row.truncated, row.capped, row.file


def recorded(database: Database) -> dict[str, int]:
    """Returns the ids of all results, by the names of their records."""
    with database.read() as connection:
        return dict(connection.execute(select(results.c.record, results.c.id)).all())


def has_newer(database: Database, record: Record, *, or_as_new: bool = False) -> bool:
    series = [results.c[name] == record.result[name] for name in _SERIES]
    finished_at = record.result["finished_at"]
    later = results.c.finished_at >= finished_at if or_as_new else results.c.finished_at > finished_at
    newer = select(results.c.id).where(*series, later, results.c.is_current)
    with database.read() as connection:
        return connection.scalar(newer.limit(1)) is not None


def add(database: Database, record: Record, run: int, keys: Sequence[str] = (), *, outdated: bool = False) -> int:
    """Commits a result, and drops from the journal the responses with these keys, which its sealed file now holds.

    It supersedes the others of its series, unless it is `outdated`.
    """
    result = record.result
    scope = {name: result[name] for name in ("fingerprint", "engine_key")}
    parents = [
        (fingerprints, {"fingerprint": result["fingerprint"], "files": record.files}),
        (engines, {"engine_key": result["engine_key"], "engine": record.engine["engine"], "settings": record.engine}),
        (tasks, {"task_hash": result["task_hash"], **record.task}),
    ]
    series = [results.c[name] == result[name] for name in _SERIES]
    with database.write() as connection:
        for table, row in parents:
            connection.execute(insert(table).prefix_with("OR IGNORE"), row)
        sealed_id = copy_of = None
        if record.sealed:
            same = select(sealed.c.id).where(
                sealed.c.fingerprint == result["fingerprint"], sealed.c.file == record.sealed
            )
            sealed_id = connection.scalar(same)
            if sealed_id is None:
                sealed_id = connection.execute(
                    insert(sealed), {"file": record.sealed, "run_id": run, **scope}
                ).lastrowid
            else:
                first = select(func.min(results.c.id)).where(results.c.fingerprint == result["fingerprint"])
                copy_of = connection.scalar(first.where(results.c.sealed_id == sealed_id))
        if keys:
            drop_from_journal(connection, **scope, keys=keys)
        if is_current := not outdated:
            connection.execute(update(results).where(*series).values(is_current=False))
        links = {
            "record": record.name,
            "sealed_id": sealed_id,
            "copy_of": copy_of,
            "is_current": is_current,
            "run_id": run,
        }
        added: int = connection.execute(insert(results), result | links).lastrowid
        if record.scores:
            main = main_score(record.scores)
            rows = [
                {"result_id": added, "position": place, "is_main": score is main, **asdict(score)}
                for place, score in enumerate(record.scores)
            ]
            connection.execute(insert(scores), rows)
        return added


def tag(database: Database, ids: Iterable[int], names: Sequence[str]) -> None:
    if rows := [{"result_id": result, "tag": name} for result in ids for name in names]:
        with database.write() as connection:
            connection.execute(insert(tags).prefix_with("OR IGNORE"), rows)


def tags_by_result(database: Database) -> dict[int, list[str]]:
    by_result: dict[int, list[str]] = {}
    with database.read() as connection:
        for result, name in connection.execute(select(tags)):
            by_result.setdefault(result, []).append(name)
    return by_result


def make_current(database: Database, result: int, path: str) -> None:
    """Shows this result again, when earlier weights or settings have come back or the checkpoint has moved."""
    with database.write() as connection:
        row = connection.execute(select(results).where(results.c.id == result)).mappings().one()
        series = [results.c[name] == row[name] for name in _SERIES]
        connection.execute(update(results).where(*series).values(is_current=results.c.id == result))
        connection.execute(update(results).where(results.c.id == result).values(path=path))


def paths(database: Database) -> list[str]:
    """Returns the paths of the checkpoints that have computed results."""
    with database.read() as connection:
        return list(connection.scalars(select(results.c.path).where(_NOT_IMPORTED).distinct()))


def places(database: Database, origin: str) -> list[Place]:
    """Returns the names of the computed results whose paths begin so."""
    query = select(*(results.c[name] for name in Place._fields)).distinct()
    with database.read() as connection:
        begins = func.substr(results.c.path, 1, len(origin)) == origin
        return [Place(*row) for row in connection.execute(query.where(begins, _NOT_IMPORTED))]


def move(database: Database, old: Place, new: Place) -> None:
    """Gives a checkpoint's computed results another model, name or step."""
    at_old = [results.c[name] == getattr(old, name) for name in ("model", "checkpoint", "path")]
    with database.write() as connection:
        ids = list(connection.scalars(select(results.c.id).where(*at_old, _NOT_IMPORTED)))
        _rename(connection, ids, new._asdict())
        connection.execute(delete(sightings).where(sightings.c.path == old.path, sightings.c.model == old.model))


def _rename(connection: Connection, ids: Sequence[int], names: Mapping[str, Any]) -> None:
    """Renames results. Each series that they leave or join still has one current result."""
    row, series = results.c, [results.c[name] for name in _SERIES]
    pairs = connection.execute(select(row.model, row.checkpoint).where(among(row.id, ids)).distinct()).all()
    connection.execute(update(results).where(among(row.id, ids)).values(**names))
    for model, checkpoint in {*map(tuple, pairs), (names["model"], names["checkpoint"])}:
        of_checkpoint = row.model == model, row.checkpoint == checkpoint
        ranked = select(row.id, *series).where(*of_checkpoint).order_by(row.is_current, row.finished_at, row.id)
        current = {tuple(key): result for result, *key in connection.execute(ranked)}
        connection.execute(update(results).where(*of_checkpoint).values(is_current=among(row.id, current.values())))


def _scores(connection: Connection, result: int) -> list[Score]:
    query = select(*(scores.c[field.name] for field in fields(Score))).where(scores.c.result_id == result)
    return [Score(*row) for row in connection.execute(query.order_by(scores.c.position))]
