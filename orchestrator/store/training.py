"""Records how far into its training each checkpoint is, and which ones have diverged."""

import time
from collections.abc import Collection, Mapping
from typing import Any

from evalsweep.orchestrator.store.database import Database, among, equal
from evalsweep.orchestrator.store.filter import Filter, Where

_OF_CHECKPOINT = equal("model", "checkpoint")


def position(database: Database, model: str, checkpoint: str) -> Any:
    """Returns the checkpoint's row of `positions`, or None."""
    query = f"SELECT * FROM positions WHERE {_OF_CHECKPOINT}"
    return next(iter(database.objects(query, {"model": model, "checkpoint": checkpoint})), None)


def set_position(database: Database, row: Mapping[str, Any]) -> None:
    database.insert("positions", [row], "REPLACE")


def positions(database: Database, models: Collection[str]) -> dict[tuple[str, str], tuple[int, float, int]]:
    """Returns each checkpoint's tokens, FLOPs and parameters, any of which may be None."""
    query = f"SELECT model, checkpoint, tokens, flops, parameters FROM positions WHERE model {among('models')}"
    return {row[:2]: row[2:] for row in database.rows(query, {"models": list(models)})}


def tokens_per_step(database: Database) -> dict[str, int]:
    return dict(database.rows("SELECT model, tokens_per_step FROM models"))


def set_tokens_per_step(database: Database, model: str, tokens: int | None) -> None:
    if tokens is None:
        database.change("DELETE FROM models WHERE model = :model", {"model": model})
    elif tokens_per_step(database).get(model) != tokens:
        database.insert("models", [{"model": model, "tokens_per_step": tokens}], "REPLACE")


def give_step(database: Database, names: Mapping[str, Any]) -> None:
    """Gives a step to the checkpoint's results that have none, if they are of these very weights."""
    stepless = f"{equal('model', 'checkpoint', 'fingerprint')} AND step IS NULL"
    if database.value(f"SELECT 1 FROM results WHERE {stepless}", names):
        database.change(f"UPDATE results SET step = :step WHERE {stepless}", names)


def places(database: Database) -> list[tuple[str, str, int]]:
    """Returns the model, name and step of every checkpoint with a step that has a result, or that a run has seen."""
    parts = (
        f"SELECT model, checkpoint, step FROM {table} WHERE step IS NOT NULL" for table in ("results", "sightings")
    )
    return database.rows(" UNION ".join(parts))


def copy(database: Database, source: Database, renamed: Mapping[str, str]) -> None:
    """Takes over what another store knows, and this one does not. `renamed` maps its models' names to ours."""
    for table in ("positions", "models", "diverged"):
        rows = [vars(row) for row in source.objects(f"SELECT * FROM {table}")]
        for row in rows:
            row |= {name: renamed[row[name]] for name in ("model", "checkpoint") if row.get(name) in renamed}
        database.insert(table, rows, "INSERT OR IGNORE")


def add_diverged(database: Database, result: Mapping[str, Any], details: Mapping[str, Any]) -> None:
    """`result` has the names and keys that the task's result would have had."""
    names = ("model", "checkpoint", "step", "path", "task", "variant", "engine_key")
    row = {name: result[name] for name in names} | {"finished_at": time.time(), "details": dict(details)}
    database.insert("diverged", [row], "REPLACE")


def diverged(database: Database, wanted: Filter) -> list[Any]:
    """Returns the wanted tasks on which a checkpoint gave NaN, unless it has had a result for them since."""
    where = Where(wanted)
    later = " AND ".join(f"later.{name} = results.{name}" for name in ("model", "checkpoint", "task"))
    mended = f"SELECT 1 FROM main.results AS later WHERE {later} AND later.finished_at > results.finished_at"
    conditions = " AND ".join([*where.results(), f"NOT EXISTS ({mended})"])
    query = f"SELECT * FROM (SELECT *, NULL AS id, 1 AS is_current FROM diverged) AS results WHERE {conditions}"
    return database.objects(f"{query} ORDER BY model, step NULLS LAST, task", where.parameters, ["details"])
