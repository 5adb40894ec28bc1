"""Records each run: its spec, versions and hardware, its progress, and where its time went."""

import datetime
import os
import platform
import time
from collections.abc import Collection, Mapping
from typing import Any

from evalsweep.orchestrator.store.database import Database, among, equal
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.options import BUDGETS

SILENCE_SECONDS = 120

RUN_COLUMNS: dict[str, type] = {"id": int, "state": str, "started_at": str, "updated_at": str, "host": str, "pid": int}
_JSON = ("requests", "tokens", "engines", "workers", "problems", "seconds", "spec", "versions", "hardware", "nodes")
RUN_COLUMNS |= dict.fromkeys(_JSON, object)


def timestamp(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="milliseconds")


def start(
    database: Database,
    spec: Mapping[str, Any],
    versions: Mapping[str, str],
    hardware: Mapping[str, Any],
    *,
    forced: bool,
    log: str | None = None,
) -> int:
    now = time.time()
    row = {"state": "running", "forced": forced, "spec": spec, "versions": versions, "hardware": hardware}
    row |= {"host": platform.node(), "pid": os.getpid(), "started_at": now, "updated_at": now}
    row |= {"requests": {"done": 0, "total": 0}, "workers": [], "nodes": {}, "seconds": {}, "problems": []}
    row |= {"tokens": {}, "engines": {}, "log": log}
    return database.insert("runs", [row])


def copy(database: Database, source: Database, run: int) -> int:
    """Takes over another store's run, unless that has been done. Returns its number here."""
    row = vars(source.objects("SELECT * FROM runs WHERE id = :id", {"id": run})[0])
    del row["id"]
    # It must neither pass for one that uses this store, nor be resumed here.
    row |= {"forced": False, "workers": [], "log": None, "state": row["state"].replace("running", "interrupted")}
    with database.write():
        same = database.value(f"SELECT id FROM runs WHERE {equal('host', 'pid', 'started_at')}", row)
        copied = int(same or database.insert("runs", [row]))
        if verdict := verdicts(source).get(run):
            set_verdict(database, copied, verdict)
    return copied


def update(database: Database, run: int, **values: Any) -> None:
    values["updated_at"] = time.time()
    database.change(f"UPDATE runs SET {', '.join(map(equal, values))} WHERE id = :id", values | {"id": run})


def remove(database: Database, run: int) -> None:
    """Removes a run to which nothing refers yet."""
    database.change("DELETE FROM runs WHERE id = :id", {"id": run})


def find(database: Database, number: int) -> Any:
    """Returns the run's row, in the state `killed` if it has died, or None if there is no such run."""
    for run in database.objects("SELECT * FROM runs WHERE id = :id", {"id": number}, _JSON):
        run.state = "killed" if run.state == "running" and not is_alive(run) else run.state
        return run
    return None


def with_logs(database: Database) -> list[int]:
    return database.column("SELECT id FROM runs WHERE log IS NOT NULL")


def set_verdict(database: Database, run: int, verdict: Mapping[str, Any]) -> None:
    database.insert("verdicts", [{"run_id": run, "verdict": dict(verdict)}], "REPLACE")


def verdicts(database: Database) -> dict[int, dict[str, Any]]:
    """Returns what each race and bisection has found, by its run."""
    return {row.run_id: row.verdict for row in database.objects("SELECT * FROM verdicts", from_json=["verdict"])}


def unfinished_forced(database: Database, spec: Mapping[str, Any]) -> tuple[int, bool]:
    """Returns the first run whose work a forced run keeps, and whether that is an earlier run which it resumes."""
    query = "SELECT id, state, forced, spec, requests FROM runs ORDER BY id DESC"
    earlier = database.objects(query, from_json=("spec", "requests"))
    first = new = earlier[0].id + 1 if earlier else 1
    for run in earlier:
        same = all(run.spec.get(name) == spec[name] for name in ("checkpoints", "tasks"))
        is_all_done = run.requests["done"] == run.requests["total"]
        finished = run.state == "complete" or (run.state == "incomplete" and is_all_done)
        if not run.forced or not same or finished:
            break
        first = run.id
    return first, first != new


def pace(database: Database, model: str, engine_key: str) -> tuple[float, float] | None:
    """Returns a worker's seconds per load and per token, in the latest run that computed results for this model."""
    query = f"""
        SELECT * FROM runs WHERE json_extract(tokens, '$.answered') > 0 AND id IN (
            SELECT run_id FROM results
            WHERE {equal("model", "engine_key")} AND copy_of IS NULL AND sealed_id IS NOT NULL
        ) ORDER BY id DESC LIMIT 1"""
    for run in database.objects(query, {"model": model, "engine_key": engine_key}, _JSON):
        return run.seconds["loading"] / sum(run.engines.values()), run.seconds["computing"] / run.tokens["answered"]
    return None


def read(database: Database, last: int | None = None) -> list[dict[str, Any]]:
    rows = []
    most = {"last": -1 if last is None else last}
    for run in database.objects("SELECT * FROM runs ORDER BY id DESC LIMIT :last", most, _JSON):
        row = {name: getattr(run, name) for name in RUN_COLUMNS}
        if run.state == "running" and not is_alive(run):
            row |= {"state": "killed", "workers": []}
        rows.append(row | {"started_at": timestamp(run.started_at), "updated_at": timestamp(run.updated_at)})
    return rows


def chosen_options(database: Database, ids: Collection[int]) -> dict[int, set[tuple[str, str]]]:
    """Says of each run where its sweep set the number of examples (`fewshot`) or the answers' `budget`.

    Each pair has the name of a task's entry, which is empty for the whole sweep, and the option.
    """
    query = f"SELECT id, spec FROM runs WHERE id {among('ids')}"
    chosen: dict[int, set[tuple[str, str]]] = {}
    for run in database.objects(query, {"ids": list(ids)}, ["spec"]):
        for entry in (run.spec, *run.spec.get("checkpoints", ()), *run.spec.get("tasks", ())):
            is_set = {"fewshot": entry.get("fewshot") is not None, "budget": entry.get("gen", {}).keys() & BUDGETS}
            chosen.setdefault(run.id, set()).update((entry.get("name", ""), name) for name in is_set if is_set[name])
    return chosen


def living(database: Database) -> set[int]:
    return {run.id for run in database.objects("SELECT * FROM runs WHERE state = 'running'") if is_alive(run)}


def refuse_if_any_lives(database: Database) -> None:
    if ids := living(database):
        raise InputError(f"run {min(ids)} is using the store {database.folder}.", "End it, or wait for it.")


def is_alive(run: Any) -> bool:
    """Looks for the process, or on another host for a recent update, since a killed driver cannot record its end."""
    import psutil

    if run.state != "running":
        return False
    if run.host != platform.node():
        return bool(time.time() - run.updated_at < SILENCE_SECONDS)
    try:
        process = psutil.Process(run.pid)
        # A process that began later has only been given the same number.
        return bool(process.status() != psutil.STATUS_ZOMBIE and process.create_time() < run.started_at + 2)
    except psutil.Error:
        return False
