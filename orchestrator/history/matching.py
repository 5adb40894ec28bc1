"""Finds the checkpoints that a comparison names, and which of their results belong together."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import itemgetter

from evalsweep.orchestrator.history import scores, series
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
        series.leading(result, wanted.metrics)[0] if wanted.metrics else min(result, key=lambda row: -series.sign(row))
        for result in series.grouped(rows, itemgetter("id")).values()
    )
    return {row["task"] for row in deciding if row["value"] is None and row["metric"] != "bypass"}


def all_scores_of(database: Database, name: str, wanted: Filter, notice: scores.Notice = scores.ignore) -> list[Row]:
    """Returns the wanted scores of one checkpoint, or of a model that has only one."""
    reasons: list[str] = []
    for named in (replace(wanted, checkpoints=[name]), replace(wanted, checkpoints=(), models=[name])):
        if rows := scores.read(database, named, notice=reasons.append):
            break
        if scores.diverged(database, named):
            raise InputError(f"{name} has diverged: its outputs are NaN, so it has no score.", "Name an earlier one.")
        if reasons:
            raise InputError(reasons[0], "Run the sweep with what it lacks, or name other tasks.")
    else:
        raise InputError(
            f"{name} has no such scores.", "`evalsweep scores` lists them. Name a checkpoint as MODEL@STEP."
        )
    if len(series.grouped(rows, itemgetter("model", "step"))) == 1:  # A final save shares the last step.
        rows = list(filter(series.has_number, rows)) or rows
    if len(checkpoints := series.grouped(rows, _CHECKPOINT)) > 1:
        names = [f"{model}@{checkpoint}" for model, checkpoint in checkpoints]
        remedy = "Name one as MODEL@STEP. `compare A B --along step` takes two whole runs."
        raise InputError(f"{name} could be any of {listed(names)}.", remedy)
    for reason in reasons:
        notice(reason)
    return rows


def scores_of_model(database: Database, name: str, wanted: Filter, notice: scores.Notice) -> list[Row]:
    """Returns the wanted scores of one model on one engine key, which a final `#vllm` can name."""
    model, _, engine = (name, "", "") if name in queries.models(database) else name.partition("#")
    if "@" in model and model not in queries.models(database):
        raise InputError(f"--along takes models, and {name} is a checkpoint.", "Narrow the runs with --steps.")
    wanted = replace(wanted, models=[model], engines=[engine] if engine else wanted.engines)
    rows = scores_of_runs(database, wanted, notice, main=False, says_unmatched=False)
    if len(models := sorted({row["model"] for row in rows})) > 1:
        raise InputError(f"{name} could be any of {listed(models)}.", "Name one model.")
    return rows


def scores_of_runs(
    database: Database, wanted: Filter, notice: scores.Notice, *, main: bool, says_unmatched: bool = True
) -> list[Row]:
    """Returns the wanted scores that have a value, without speeds. It raises if there are none."""
    reasons: list[str] = []
    rows = scores.read(database, wanted, main=main, notice=reasons.append)
    if not (rows := [row for row in rows if row["value"] is not None and not series.is_speed(row)]):
        whose = f" of {listed(wanted.models)}" if wanted.models else ""
        remedy = f"`evalsweep scores` lists them. The models are {listed(queries.models(database), 8) or 'none'}."
        raise InputError(reasons[0] if reasons else f"there are no such scores{whose}.", remedy)
    reasons += scores.unmatched(wanted, rows) if says_unmatched else []
    for text in (*reasons, *scores.divergence_notices(scores.diverged(database, wanted))):
        notice(text)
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
    before = replace(wanted, models=[first["model"]], checkpoints=(), steps=(0, first["step"] - 1))
    rows = scores.read(database, before, main=True)
    rows = [row for row in rows if row["engine_key"] in engines and row["value"] is not None]
    return series.on_curves([row for row in rows if row["step"] == rows[-1]["step"]], "step")


def earlier_pairs(database: Database, candidate: Sequence[Row], against: str, wanted: Filter) -> list[Pair]:
    """Pairs each score with the previous or the best one of its own series."""
    first = candidate[0]
    if against == "previous" and first["step"] is None:
        raise InputError(f"{series.checkpoint_name(first)} has no step, so none precedes it.", "Name both checkpoints.")
    rows = scores.read(database, replace(wanted, models=[first["model"]], checkpoints=()), main=True)
    rivals = [
        row
        for row in rows
        if row["value"] is not None and row["model"] == first["model"] and row["checkpoint"] != first["checkpoint"]
        if row["fingerprint"] != first["fingerprint"] or (series.has_number(row) and series.has_number(first))
        if against == "best" or (row["step"] is not None and row["step"] < first["step"])
    ]

    def series_key(row: Row) -> tuple[object, ...]:
        return series.measure(row), row["engine_key"]

    def merit(row: Row) -> tuple[float, bool]:
        return series.sign(row) * row["value"] if against == "best" else row["step"], series.has_number(row)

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
