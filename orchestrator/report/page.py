"""Puts the report's data, script and style into one file."""

import base64
import datetime
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from importlib import resources
from operator import itemgetter
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.durable import users_file
from evalsweep.orchestrator.history import axes, scores, series
from evalsweep.orchestrator.report import details, differences, measures
from evalsweep.orchestrator.store import runs
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row

_MOST_RUNS = 30


def write(database: Database, wanted: Filter, compared: tuple[str, str] | None, target: Path) -> list[str]:
    """Writes the report to `target`, and returns notices of what had to be left out."""
    from plotly.offline import get_plotlyjs

    data = _data(database, wanted, compared)
    files = resources.files(__package__)
    # The page must be one file, so each module is its own address.
    modules = {
        file.name.removesuffix(".js"): f"data:text/javascript;base64,{base64.b64encode(file.read_bytes()).decode()}"
        for file in (files / "script").iterdir()
    }
    parts = {
        "css": (files / "report.css").read_text("utf-8"),
        "modules": json.dumps({"imports": modules}),
        "plotly": get_plotlyjs(),
        # Within a script element, `</script>` or `<!--` in a model's text would end or change it.
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    }
    page = re.sub(r"@@(\w+)@@", lambda match: parts[match[1]], (files / "report.html").read_text("utf-8"))
    with users_file(target) as stream:
        stream.write(page.encode())
    return list(data["notices"])


def _data(database: Database, wanted: Filter, compared: tuple[str, str] | None) -> dict[str, Any]:
    notices: list[str] = []
    scored = measures.read(database, wanted, notices)
    diverged = scores.diverged(database, wanted, scored)
    rows = scores.in_order([*scored, *diverged])
    names = series.Names(rows)
    subjects = series.by_subject(rows, names)
    places = {series.subject(first): place for place, (first, *_) in enumerate(subjects)}
    mains = [row for row in rows if row["main"]]
    top = {(row["task"], row["variant"]) for row in (mains if wanted.tasks else series.top_measures(mains))}
    by_measure = sorted(series.by_measure(rows), key=lambda of_measure: not of_measure[0].get("parts"))
    with_samples = series.by_subject([row for row in scored if row["main"]], names)
    # --compare names two checkpoints, or else two runs.
    whole_runs = {row["model"] for row in rows if row["checkpoint"] != row["model"]}
    checkpoints = None if compared and whole_runs.issuperset(compared) else compared
    return {
        "made": datetime.datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        "lines": list(_lines([first for first, *_ in subjects], names)),
        "subjects": [
            {"name": names.subject(row), "line": names.line(row), "numbered": series.has_number(row)}
            | {axis: row[axis] for axis in axes.NAMES}
            for row, *_ in subjects
        ],
        "axes": [axis for axis in axes.NAMES if axis == "step" or any(row[axis] is not None for row, *_ in subjects)],
        "metrics": sorted({row["metric"] for row in scored if not row["length"]}),
        "measures": [measures.describe(of_measure, names, places, top) for of_measure in by_measure],
        "differences": differences.between_runs(database, scored, names, compared or (), wanted, notices),
        "depths": details.needle_depths(database, with_samples, places, names, notices),
        "comparisons": details.comparisons(database, with_samples, checkpoints, wanted, names, notices),
        "searches": list(itertools.islice(_searches(database, rows, names), _MOST_RUNS)),
        "runs": list(itertools.islice(_runs(database, scored, names), _MOST_RUNS)),
        "notices": list(dict.fromkeys([*notices, *scores.divergence_notices(diverged)])),
    }


def _lines(subjects: Sequence[Row], names: series.Names) -> Iterator[dict[str, Any]]:
    for row, *_ in series.grouped(subjects, series.line).values():
        engine = {"engine": series.engine_name(row), "key": row["engine_key"][:6]}
        yield {"name": names.line(row), "model": row["model"]} | engine


def _searches(database: Database, rows: Sequence[Row], names: series.Names) -> Iterator[dict[str, Any]]:
    """Yields the races and bisections of these models that have ended, newest first, and a repeated one once."""
    lines, seen = {row["model"]: names.line(row) for row in rows}, set()
    for run, verdict in sorted(runs.verdicts(database).items(), reverse=True):
        shown = [lines[model] for model in verdict["models"] if model in lines]
        if shown and verdict["sentence"] and verdict["sentence"] not in seen:
            seen.add(verdict["sentence"])
            fields = {name: verdict[name] for name in ("kind", "task", "metric", "share", "sentence", "checkpoints")}
            yield fields | {"run": run, "lines": shown, "tasks": verdict["task"].split(", ")}


def _runs(database: Database, rows: Sequence[Row], names: series.Names) -> Iterator[dict[str, Any]]:
    """Yields the runs of these scores, and earlier unfinished ones, whose responses the next may have scored."""
    by_run = series.grouped(rows, itemgetter("run"))
    for run in runs.read(database):
        scoring = min((number for number in by_run if number >= run["id"]), default=None)
        if run["seconds"].get("computing") and scoring and (scoring == run["id"] or run["state"] != "complete"):
            yield {name: run[name] for name in ("id", "state", "started_at", "seconds", "tokens")} | {
                "tasks": sorted({row["task"] for row in by_run[scoring]}),
                "lines": sorted(set(map(names.line, by_run[scoring]))),
            }
