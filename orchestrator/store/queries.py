"""Queries results in plain SQL, so that a command which only reads starts quickly."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from evalsweep.orchestrator.store.database import Database, among
from evalsweep.orchestrator.store.filter import Filter, Where
from evalsweep.tasks.keys import digest
from evalsweep.tasks.options import IGNORED

Row = dict[str, Any]

_FINGERPRINTS = """
    SELECT model, checkpoint, count(DISTINCT fingerprint) AS count FROM main.results
    WHERE source IS NULL GROUP BY model, checkpoint"""
_TAGS = "SELECT json_group_array(tag) FROM main.tags WHERE result_id = results.id"
# Where nothing is to be removed the text stays as it was stored, since `json_remove` would also drop its spaces.
_OPTIONS = f"iif(instr(results.options, '{IGNORED}'), json_remove(results.options, '$.{IGNORED}'), results.options)"
_PUBLIC: dict[str, tuple[type, str]] = {
    "model": (str, "results.model"),
    "checkpoint": (str, "results.checkpoint"),
    "step": (int, "results.step"),
    "task": (str, "results.task"),
    "metric": (str, "scores.metric"),
    "filter": (str, "scores.filter"),
    "value": (float, "scores.value"),
    "stderr": (float, "scores.stderr"),
    "n": (int, "scores.n"),
    "higher_is_better": (bool, "scores.higher_is_better"),
    "main": (bool, "scores.is_main"),
    "limit": (float, "json_extract(results.options, '$.limit')"),
    "length": (int, "json_extract(results.options, '$.length')"),
    "window": (int, 'results."window"'),
    "truncated": (int, "results.truncated"),
    "capped": (int, "results.capped"),
    "options": (object, _OPTIONS),
    "engine": (str, "engines.engine"),
    "dtype": (str, "json_extract(engines.settings, '$.dtype')"),
    "label": (str, "json_extract(engines.settings, '$.label')"),
    "path": (str, "results.path"),
    "fingerprint": (str, "results.fingerprint"),
    "by_label": (bool, "json_extract(engines.settings, '$.by_label') IS NOT NULL"),
    "fingerprints": (int, "coalesce(files.count, 0)"),
    "engine_key": (str, "results.engine_key"),
    "task_hash": (str, "results.task_hash"),
    "variant": (str, "results.variant"),
    "source": (str, "results.source"),
    "tags": (object, f"({_TAGS})"),
    "superseded": (bool, "NOT results.is_current"),
    "finished_at": (str, "strftime('%Y-%m-%dT%H:%M:%f+00:00', results.finished_at, 'unixepoch')"),
    "judge": (str, "json_extract(results.options, '$.judge')"),
    "unparsed_calls": (int, "results.unparsed"),
}
_INTERNAL: dict[str, tuple[type, str]] = {
    "id": (int, "results.id"),
    "run": (int, "results.run_id"),
    "record": (str, "results.record"),
    "file": (str, "(SELECT file FROM main.sealed WHERE id = results.sealed_id)"),
    "shards": (object, "tasks.shards"),
    "members": (object, "tasks.members"),
    "total": (int, "tasks.total"),
}
SCORE_COLUMNS = {name: kind for name, (kind, _) in _PUBLIC.items()}


def _select(columns: Mapping[str, tuple[type, str]], *, counting: bool = True) -> str:
    listed = ", ".join(f'{sql} AS "{name}"' for name, (_, sql) in columns.items())
    counts = _FINGERPRINTS if counting else "SELECT NULL AS model, NULL AS checkpoint, NULL AS count"
    return f"""
        SELECT {listed} FROM main.results
        JOIN main.scores ON scores.result_id = results.id
        JOIN main.engines USING (engine_key)
        JOIN main.tasks USING (task_hash)
        LEFT JOIN ({counts}) AS files ON files.model = results.model AND files.checkpoint = results.checkpoint"""


SCORES_VIEW = _select(_PUBLIC | {"run": _INTERNAL["run"]})


def scores(database: Database, wanted: Filter, *, main: bool = False) -> list[Row]:
    """Returns the wanted scores. `main` keeps each result's main one, unless the filter names metrics or filters."""
    where = Where(wanted)
    conditions = [*where.results(), *(where.scores() or (["scores.is_main"] if main else []))]
    return _scores(database, conditions, where.parameters)


def scores_of(database: Database, ids: Sequence[int]) -> list[Row]:
    listed = ["results.id IN (SELECT value FROM json_each(:ids))"]
    return _scores(database, listed, {"ids": json.dumps(list(ids))})


def members(database: Database, group: Row, wanted: Filter) -> list[Row]:
    """Returns the wanted scores of a group's tasks, also if superseded since. `fingerprints` is not counted."""
    where = Where(wanted)
    same = ("model", "checkpoint", "fingerprint", "engine_key")
    conditions = [*where.scores(), *(f"results.{name} = :{name}" for name in same)]
    conditions += ["results.task_hash IN (SELECT value FROM json_each(:members))", "results.id < :id"]
    parameters = where.parameters | {name: group[name] for name in (*same, "id")}
    parameters["members"] = json.dumps(group["members"])
    rows = _scores(database, conditions, parameters, counting=False)
    newest = {row["task_hash"]: row["id"] for row in rows}
    return [row for row in rows if newest[row["task_hash"]] == row["id"]]


def _scores(
    database: Database, conditions: Sequence[str], parameters: Mapping[str, Any], *, counting: bool = True
) -> list[Row]:
    columns = _PUBLIC | _INTERNAL
    order = "results.model, results.step NULLS LAST, results.checkpoint, results.task, results.id, scores.position"
    query = f"{_select(columns, counting=counting)} WHERE {' AND '.join(conditions) or 1} ORDER BY {order}"
    rows = [dict(zip(columns, row, strict=True)) for row in database.rows(query, parameters)]
    readers: dict[type, Callable[[Any], Any]] = {bool: bool, object: functools.cache(json.loads)}
    for name, (kind, _) in columns.items():
        if read := readers.get(kind):
            for row in rows:
                row[name] = None if row[name] is None else read(row[name])
    return rows


def models(database: Database) -> list[str]:
    return database.column("SELECT DISTINCT model FROM results UNION SELECT model FROM diverged")


def has_task(database: Database, task: str) -> bool:
    return bool(database.value("SELECT 1 FROM results WHERE task = :task", {"task": task}))


def count(database: Database, wanted: Filter) -> int:
    """Returns the number of the wanted results."""
    where = Where(wanted)
    query = f"SELECT count(*) FROM main.results WHERE {' AND '.join(where.results()) or 1}"
    return int(database.value(query, where.parameters))


def metrics_by_task(database: Database) -> dict[str, list[tuple[str, str]]]:
    """Returns the metrics and filters of every task that has a result."""
    query = "SELECT DISTINCT task, metric, filter FROM results JOIN scores ON result_id = id WHERE is_current"
    by_task: dict[str, list[tuple[str, str]]] = {}
    for task, metric, name in database.rows(query):
        by_task.setdefault(task, []).append((metric, name))
    return by_task


def variant_counts(database: Database, tasks: Sequence[str]) -> dict[str, int]:
    """Returns how many current results each variant of these tasks has."""
    query = f"SELECT variant, count(*) FROM results WHERE is_current AND task {among('tasks')} GROUP BY variant"
    return dict(database.rows(query, {"tasks": tasks}))


def computed_on(database: Database, row: Row) -> list[Row]:
    """Returns the `hardware` and `versions` of each node that computed a result, as far as they are known.

    A run that only scored, copied or averaged has no nodes, and the last one before it with these weights stands in.
    """
    query = """
        SELECT runs.nodes FROM sealed JOIN runs ON runs.id = sealed.run_id
        WHERE fingerprint = :fingerprint AND engine_key = :engine_key AND runs.nodes != '{}'
        AND runs.id <= coalesce((SELECT run_id FROM sealed WHERE fingerprint = :fingerprint AND file = :file), :run)
        ORDER BY runs.id DESC LIMIT 1"""
    runs = database.rows(query, {name: row[name] for name in ("fingerprint", "engine_key", "file", "run")})
    return list(json.loads(runs[0][0]).values()) if runs else []


def unfinished(database: Database, row: Row) -> int | None:
    """Returns the last run that saw the row's checkpoint, if that run has not stored every result of it."""
    query = "SELECT run_id FROM sightings WHERE model = :model AND checkpoint = :checkpoint AND NOT done"
    found = [] if row["source"] else database.rows(query, {name: row[name] for name in ("model", "checkpoint")})
    return found[0][0] if found else None


def is_of_latest_files(database: Database, row: Row) -> bool:
    """Tells whether the result is known to be of the files that its checkpoint had when a run last saw it."""
    if (run := unfinished(database, row)) and row["run"] < run:
        key = digest(unfinished_key(row["model"], row["checkpoint"], run))
        known = database.rows("SELECT value FROM memos WHERE key = :key", {"key": key})
        return bool(known) and json.loads(known[0][0]) == [row["fingerprint"]]
    query = """
        SELECT fingerprint FROM results WHERE model = :model AND checkpoint = :checkpoint AND engine_key = :engine_key
        AND is_current ORDER BY finished_at DESC LIMIT 1"""
    latest = database.rows(query, {name: row[name] for name in ("model", "checkpoint", "engine_key")})
    return latest == [(row["fingerprint"],)]


def unfinished_key(model: str, checkpoint: str, run: int) -> list[object]:
    """Under this, a run that leaves results of a checkpoint missing remembers the fingerprint that it found."""
    return ["unfinished", model, checkpoint, run]
