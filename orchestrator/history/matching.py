"""Finds the checkpoints that a comparison names, and which of their results belong together."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from operator import itemgetter

from evalsweep.orchestrator.history import series
from evalsweep.orchestrator.store import queries
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.orchestrator.text import listed
from evalsweep.tasks.errors import InputError

Pair = tuple[Row, Row]

_CHECKPOINT = itemgetter("model", "checkpoint")
_QUESTION = itemgetter("task", "length", "metric", "filter")


def scores_of(database: Database, name: str, wanted: Filter) -> list[Row]:
    """Returns the wanted scores that have a value."""
    return [row for row in all_scores_of(database, name, wanted) if row["value"] is not None]


def undefined(rows: Sequence[Row], wanted: Filter) -> set[str]:
    """Returns the tasks whose deciding score has no value. Another of their metrics is no stand-in for it."""
    deciding = (
        series.leading(scores, wanted.metrics)[0] if wanted.metrics else min(scores, key=lambda row: -series.sign(row))
        for scores in series.grouped(rows, itemgetter("id")).values()
    )
    return {row["task"] for row in deciding if row["value"] is None and row["metric"] != "bypass"}


def all_scores_of(database: Database, name: str, wanted: Filter) -> list[Row]:
    """Returns the wanted scores of one checkpoint, or of a model that has only one."""
    rows = queries.scores(database, dataclasses.replace(wanted, checkpoints=[name]))
    rows = rows or queries.scores(database, dataclasses.replace(wanted, checkpoints=(), models=[name]))
    if not rows:
        raise InputError(
            f"{name} has no such scores.", "`evalsweep scores` lists them. Name a checkpoint as MODEL@STEP."
        )
    checkpoints = series.grouped(rows, _CHECKPOINT)
    if len(checkpoints) > 1:
        names = [f"{model}@{checkpoint}" for model, checkpoint in checkpoints]
        raise InputError(f"{name} could be any of {listed(names)}.", "Name one as MODEL@STEP.")
    return rows


def leading(rows: Sequence[Row], wanted: Filter) -> list[Row]:
    """Returns one score for each top-level task."""
    return series.top_level(series.leading(rows, wanted.metrics), wanted.tasks, rows)


def pairs(baseline: Sequence[Row], candidate: Sequence[Row], wanted: Filter) -> list[Pair]:
    """Pairs each top-level result of the candidate with the baseline's most alike, or failing that an unlike one."""
    baselines = series.grouped(baseline, _QUESTION)
    shared = leading([row for row in candidate if _QUESTION(row) in baselines], wanted)
    chosen: list[Pair] = []
    for question, rows in series.grouped(shared, _QUESTION).items():
        nearest = [max(((a, b) for a in baselines[question]), key=_likeness) for b in rows]
        alike = [pair for pair in nearest if are_alike(*pair)]
        if alike:
            chosen += alike
        elif not series.is_speed(rows[0]):
            chosen.append(max(nearest, key=_likeness))
    return sorted(chosen, key=lambda pair: _order(pair[1]))


def are_alike(a: Row, b: Row) -> bool:
    """Tells whether two results were asked for in the same way, if not on as many samples."""
    return bool(a["variant"] == b["variant"] or (a["limit"] != b["limit"] and task_settings(a) == task_settings(b)))


def task_settings(row: Row) -> tuple[str, bool, str]:
    options = {name: value for name, value in row["options"].items() if name != "limit"}
    return row["task"], row["source"] is None, json.dumps(options, sort_keys=True)


def previous(database: Database, candidate: Sequence[Row], wanted: Filter) -> list[Row]:
    """Returns the scores of the step before, on the candidate's engines."""
    first = candidate[0]
    engines = {row["engine_key"] for row in candidate}
    if not first["step"]:
        return []
    before = dataclasses.replace(wanted, models=[first["model"]], checkpoints=(), steps=(0, first["step"] - 1))
    rows = queries.scores(database, before, main=True)
    rows = [row for row in rows if row["engine_key"] in engines and row["value"] is not None]
    return [row for row in rows if row["step"] == rows[-1]["step"]]


def earlier_pairs(database: Database, candidate: Sequence[Row], against: str, wanted: Filter) -> list[Pair]:
    """Pairs each score with the previous or the best one of its own series."""
    first = candidate[0]
    if against == "previous" and first["step"] is None:
        raise InputError(f"{series.checkpoint_name(first)} has no step, so none precedes it.", "Name both checkpoints.")
    rows = queries.scores(database, dataclasses.replace(wanted, models=[first["model"]], checkpoints=()), main=True)
    rivals = [
        row
        for row in rows
        if row["value"] is not None and row["model"] == first["model"] and row["checkpoint"] != first["checkpoint"]
        if against == "best" or (row["step"] is not None and row["step"] < first["step"])
    ]

    def series_key(row: Row) -> tuple[object, ...]:
        return series.measure(row), row["engine_key"]

    def merit(row: Row) -> float:
        return float(series.sign(row) * row["value"] if against == "best" else row["step"])

    chosen = {key: max(points, key=merit) for key, points in series.grouped(rivals, series_key).items()}
    shared = leading([row for row in candidate if series_key(row) in chosen], wanted)
    return [(chosen[series_key(row)], row) for row in sorted(shared, key=_order)]


def option_changes(a: Row, b: Row) -> Iterator[str]:
    for name in sorted(a["options"].keys() | b["options"].keys()):
        if (before := a["options"].get(name)) != (after := b["options"].get(name)):
            short = not any(isinstance(value, dict | str) for value in (before, after))
            yield f"{name} {json.dumps(before)} -> {json.dumps(after)}".replace("null", "unset") if short else name


def _likeness(pair: Pair) -> tuple[bool, bool, bool, int, int, int]:
    """Returns a sort key, which is greatest for the pair that is fairest to compare, and then the newest."""
    a, b = pair
    changes = len(list(option_changes(a, b)))
    fewest = min(a["n"] or 0, b["n"] or 0)
    same_engine, same_variant = (a[name] == b[name] for name in ("engine_key", "variant"))
    return are_alike(a, b), same_engine, same_variant, -changes, fewest, a["id"] + b["id"]


def _order(row: Row) -> tuple[bool, str, int]:
    return series.is_speed(row), row["task"], row["length"] or 0
