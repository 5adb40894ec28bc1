"""Records each run: its spec, versions and hardware, its progress, and where its time went."""

import datetime
import os
import platform
import time
from collections.abc import Mapping
from typing import Any

from sqlalchemy import func, insert, select
from sqlalchemy import update as change

from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.schema import results, runs
from evalsweep.tasks.errors import InputError

SILENCE_SECONDS = 120

RUN_COLUMNS: dict[str, type] = {"id": int, "state": str, "started_at": str, "updated_at": str, "host": str, "pid": int}
RUN_COLUMNS |= dict.fromkeys(
    ("requests", "tokens", "engines", "workers", "problems", "seconds", "spec", "versions", "hardware", "nodes"), object
)


def timestamp(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="milliseconds")


def start(
    database: Database,
    spec: Mapping[str, Any],
    versions: Mapping[str, str],
    hardware: Mapping[str, Any],
    *,
    forced: bool,
) -> int:
    now = time.time()
    row = {"state": "running", "forced": forced, "spec": spec, "versions": versions, "hardware": hardware}
    row |= {"host": platform.node(), "pid": os.getpid(), "started_at": now, "updated_at": now}
    row |= {"requests": {"done": 0, "total": 0}, "workers": [], "nodes": {}, "seconds": {}, "problems": []}
    row |= {"tokens": {}, "engines": {}}
    with database.write() as connection:
        return connection.execute(insert(runs), row).lastrowid


def copy(database: Database, source: Database, run: int) -> int:
    """Takes over another store's run, unless that has been done. Returns its number here."""
    with source.read() as connection:
        row = dict(connection.execute(select(runs).where(runs.c.id == run)).mappings().one())
    del row["id"]
    # It must neither pass for one that uses this store, nor be resumed here.
    row |= {"forced": False, "workers": [], "state": row["state"].replace("running", "interrupted")}
    same = [runs.c[name] == row[name] for name in ("host", "pid", "started_at")]
    with database.write() as connection:
        return connection.scalar(select(runs.c.id).where(*same)) or connection.execute(insert(runs), row).lastrowid


def update(database: Database, run: int, **values: Any) -> None:
    with database.write() as connection:
        connection.execute(change(runs).where(runs.c.id == run), {**values, "updated_at": time.time()})


def unfinished_forced(database: Database, spec: Mapping[str, Any]) -> tuple[int, bool]:
    """Returns the first run whose work a forced run keeps, and whether that is an earlier run which it resumes."""
    with database.read() as connection:
        first = new = int(connection.scalar(select(func.max(runs.c.id))) or 0) + 1
        for run in connection.execute(select(runs).order_by(runs.c.id.desc())):
            same = all(run.spec.get(name) == spec[name] for name in ("checkpoints", "tasks"))
            finished = run.state in ("complete", "incomplete") and run.requests["done"] == run.requests["total"]
            if not run.forced or not same or finished:
                break
            first = run.id
    return first, first != new


def pace(database: Database, model: str, engine_key: str) -> tuple[float, float] | None:
    """Returns a worker's seconds per load and per token, in the latest run that computed results for this model."""
    computed = results.c.copy_of.is_(None), results.c.sealed_id.is_not(None)
    run_ids = select(results.c.run_id).where(results.c.model == model, results.c.engine_key == engine_key, *computed)
    query = select(runs).where(runs.c.id.in_(run_ids), runs.c.tokens["answered"].as_integer() > 0)
    with database.read() as connection:
        run = connection.execute(query.order_by(runs.c.id.desc()).limit(1)).first()
    if run is None:
        return None
    return run.seconds["loading"] / sum(run.engines.values()), run.seconds["computing"] / run.tokens["answered"]


def read(database: Database, last: int | None = None) -> list[dict[str, Any]]:
    with database.read() as connection:
        stored = connection.execute(select(runs).order_by(runs.c.id.desc()).limit(last)).all()
    rows = []
    for run in stored:
        row = {name: getattr(run, name) for name in RUN_COLUMNS}
        if run.state == "running" and not is_alive(run):
            row |= {"state": "killed", "workers": []}
        rows.append(row | {"started_at": timestamp(run.started_at), "updated_at": timestamp(run.updated_at)})
    return rows


def living(database: Database) -> set[int]:
    with database.read() as connection:
        return {run.id for run in connection.execute(select(runs).where(runs.c.state == "running")) if is_alive(run)}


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
