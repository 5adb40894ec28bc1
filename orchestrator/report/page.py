"""Puts the report's data, script and style into one file."""

import datetime
import itertools
import json
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.durable import users_file
from evalsweep.orchestrator.history import series
from evalsweep.orchestrator.report import details
from evalsweep.orchestrator.store import queries, runs
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.tasks.errors import InputError

_MOST_RUNS = 30


def write(database: Database, wanted: Filter, compared: tuple[str, str] | None, target: Path) -> list[str]:
    """Writes the report to `target`, and returns notices of what had to be left out."""
    from plotly.offline import get_plotlyjs

    if not (rows := [row for row in queries.scores(database, wanted, main=True) if row["value"] is not None]):
        raise InputError("no scores match.", "`evalsweep scores` lists them.")
    names = series.Names(rows)
    notices: list[str] = []
    subjects = series.by_subject(rows, names)
    places = {series.subject(scores[0]): place for place, scores in enumerate(subjects)}
    top_ids = {row["id"] for row in (rows if wanted.tasks else series.top_level(rows))}
    data = {
        "made": datetime.datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        "subjects": [
            {"name": names.subject(row), "line": names.line(row), "step": row["step"]} for row, *_ in subjects
        ],
        "measures": [_measure(scores, names, places, top_ids) for scores in series.by_measure(rows)],
        "depths": details.needle_depths(database, subjects, places, names, notices),
        "comparisons": details.comparisons(database, subjects, compared, wanted, notices),
        "runs": _runs(database, {row["run"] for row in rows}),
        "notices": notices,
    }
    files = resources.files(__package__)
    parts = {name: (files / f"report.{name}").read_text("utf-8") for name in ("css", "js")}
    # Within a script element, `</script>` or `<!--` in a model's text would end or change it.
    parts |= {"plotly": get_plotlyjs(), "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")}
    page = re.sub(r"@@(\w+)@@", lambda match: parts[match[1]], (files / "report.html").read_text("utf-8"))
    with users_file(target) as stream:
        stream.write(page.encode())
    return notices


def _measure(rows: Sequence[Row], names: series.Names, places: dict[Any, int], top_ids: set[int]) -> dict[str, Any]:
    first = rows[0]
    ordered = sorted(rows, key=lambda row: places[series.subject(row)])
    return {
        "task": first["task"],
        "metric": series.metric_name(first),
        "options": names.options(first),
        "hardware": first["options"].get("speed", {}).get("hardware"),
        "length": first["length"],
        "sign": series.sign(first),
        "top": any(row["id"] in top_ids for row in rows),
        "subjects": [places[series.subject(row)] for row in ordered],
        "values": [_short(row["value"]) for row in ordered],
        "stderrs": [_short(row["stderr"]) for row in ordered],
        "notes": {place: ", ".join(notes) for place, row in enumerate(ordered) if (notes := series.caveats(row))},
    }


def _short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.7g}")


def _runs(database: Database, ids: set[int]) -> list[dict[str, Any]]:
    """Returns the runs with these ids, and earlier unfinished ones, whose responses a later run may have scored."""
    computing = (run for run in runs.read(database) if run["seconds"].get("computing"))
    wanted = (run for run in computing if run["id"] in ids or (run["state"] != "complete" and run["id"] < max(ids)))
    fields = ("id", "state", "started_at", "seconds", "tokens")
    return [{name: run[name] for name in fields} for run in itertools.islice(wanted, _MOST_RUNS)]
