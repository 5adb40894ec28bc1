"""Scans a whole run for the neighbouring checkpoints between which a score has really changed."""

import itertools
from dataclasses import dataclass

from evalsweep.orchestrator.history import compare, matching, scores, series
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.orchestrator.text import listed
from evalsweep.tasks.errors import InputError


@dataclass(frozen=True, slots=True)
class Changes:
    rows: list[Row]
    looks: int
    """This many pairs were tested, and each p-value is corrected for all of them."""
    notices: list[str]
    diverged: list[str]


def find(database: Database, wanted: Filter, alpha: float) -> Changes:
    compare.check_settings(alpha)
    notices: list[str] = []
    rows = matching.scores_of_runs(database, wanted, notices.append, main=True)
    rows = series.top_measures(series.leading(rows, wanted.metrics), wanted.tasks)
    curves = series.grouped(series.on_curves(rows, "step"), lambda row: (series.line(row), series.measure(row)))
    if not (pairs := [pair for curve in curves.values() for pair in itertools.pairwise(curve)]):
        raise InputError("no task has scores at two steps of one run.", "`evalsweep scores` shows what there is.")
    pairs.sort(key=lambda pair: (pair[1]["model"], pair[1]["step"], pair[1]["task"]))
    comparison = compare.compare_pairs(database, pairs, alpha=alpha, keep_contrasts=False)
    if untested := sorted({row["task"] for row in comparison.rows if row["p"] is None}):
        notices.append(f"these have neither samples nor standard errors, and are not tested: {listed(untested)}.")
    found = [row for row in comparison.rows if row["verdict"] in ("better", "worse")]
    looks = sum(row["p"] is not None for row in comparison.rows)
    diverged = list(dict.fromkeys(map(series.checkpoint_name, scores.diverged(database, wanted))))
    return Changes(found, looks, [*notices, *comparison.notices], diverged)
