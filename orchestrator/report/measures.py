"""Gathers the report's scores, with the other metrics and the suites that its reader can switch to."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from evalsweep.orchestrator.history import scores, series
from evalsweep.orchestrator.store import queries, suites
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.orchestrator.text import describe_options
from evalsweep.tasks.errors import InputError

_MOST_WITH_ALL_METRICS = 4000
"""Of more results than these, only the main metrics and the named ones are read."""


def read(database: Database, wanted: Filter, notices: list[str]) -> list[Row]:
    """Returns the scores that have a value. `main` is set on the one that each result is shown by at first."""
    widened = wanted
    if not wanted.metrics and queries.count(database, wanted) <= _MOST_WITH_ALL_METRICS:
        widened = dataclasses.replace(wanted, metrics=["*", "answer_*"])
    elif not wanted.metrics:
        notices.append("With this many results it has only the main metrics. Name others with --metric.")
    rows = scores.read(database, widened, main=True, notice=notices.append)
    stored = {row["id"] for row in rows}
    for name in () if wanted.tasks else suites.names(database.folder):
        try:
            averages = scores.read(
                database, dataclasses.replace(widened, tasks=[name]), main=True, notice=notices.append
            )
            rows += [row for row in averages if row["id"] not in stored]
        except InputError as error:
            notices.append(error.on_one_line())
    if not (rows := scores.in_order(row for row in rows if row["value"] is not None)):
        raise InputError(notices[0] if notices else "no scores match.", "`evalsweep scores` lists them.")
    notices += scores.unmatched(wanted, rows)
    leading = set(map(id, series.leading(rows, wanted.metrics)))
    for row in rows:
        row["main"] = id(row) in leading
    return rows


def describe(rows: Sequence[Row], names: series.Names, places: Mapping[Any, int], top: set[Any]) -> dict[str, Any]:
    """Takes the scores of one measure. A score without a value is of a checkpoint that has diverged."""
    ordered = sorted(rows, key=lambda row: places[series.subject(row)])
    scored = [row for row in rows if row["value"] is not None] or rows
    first = scored[0]
    columns = {f"{name}s": [_short(row[name]) for row in ordered] for name in ("value", "stderr", "low", "high")}
    return columns | {
        "task": first["task"],
        "variant": first["variant"][:6],
        "metric": first["metric"],
        "title": series.metric_name(first),
        "main": any(row["main"] for row in scored),
        "options": names.options(first),
        "settings": _settings(first),
        "hardware": first["options"].get("speed", {}).get("hardware"),
        "length": first["length"],
        "sign": series.sign(first),
        "top": (first["task"], first["variant"]) in top,
        "subjects": [places[series.subject(row)] for row in ordered],
        "notes": {place: ", ".join(notes) for place, row in enumerate(ordered) if (notes := series.caveats(row))},
    }


def _settings(row: Row) -> str:
    options = row["options"]
    parts = [describe_options(options, ("fewshot", "budget")), f"{row['n']:,} samples" if row["n"] else ""]
    rest = options.get("gen", {}) | {name: options[name] for name in ("system", "seed") if name in options}
    parts += [f"{name} {json.dumps(value)[:200]}" for name, value in rest.items() if name != "max_tokens"]
    if members := row.get("parts"):
        terms = (f"{weight:.3g} of {part['task']}'s {series.metric_name(part)}" for weight, part in members)
        parts.append(f"a suite of {' + '.join(terms)}{', each less chance' * row['metric'].startswith('scaled')}")
    elif row["members"]:
        parts.append(f"a group of {len(row['members']):,} tasks")
    return ", ".join(filter(None, parts))


def _short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.7g}")
