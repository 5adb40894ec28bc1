"""Finds where a comparison that is unclear by accuracy is clear by the smooth metrics of the same responses."""

from collections.abc import Sequence
from operator import itemgetter

from evalsweep.orchestrator.history import scores, series, smooth
from evalsweep.orchestrator.history.matching import Pair
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row

_RESULT = itemgetter("id")


def smooth_curves(database: Database, curves: Sequence[Sequence[Pair]]) -> list[list[Pair]]:
    """Returns each of these curves again, by each smooth metric that all its results have."""
    rows = [row for curve in curves for pair in curve for row in pair]
    stored = smooth.SmoothReader(database).rows([row for row in rows if not row.get("parts")], list(smooth.METRICS))
    for (model, _), suites in series.grouped((row for row in rows if row.get("parts")), series.line).items():
        checkpoints = {row["checkpoint"] for row in suites}
        tasks, only = list({row["task"] for row in suites}), list(checkpoints) if len(checkpoints) == 1 else []
        stored += scores.read(database, Filter([model], only, tasks, metrics=["answer_*"]))
    found = {(_RESULT(row), row["metric"]): row for row in stored}
    return [
        [(found[_RESULT(a), metric], found[_RESULT(b), metric]) for a, b in curve]
        for curve in curves
        for metric in smooth.METRICS
        if all((_RESULT(row), metric) in found for pair in curve for row in pair)
    ]


def notices(rows: Sequence[Row]) -> list[str]:
    """Takes the rows of a comparison by the smooth metrics."""
    clear = [row for row in rows if row["verdict"] in ("better", "worse")]
    texts = []
    for task, of_task in series.grouped(clear, itemgetter("task", "label")).items():
        ways = [
            f"{verdict} by {', '.join(dict.fromkeys(row['metric'] for row in alike))}"
            for verdict, alike in series.grouped(of_task, itemgetter("verdict")).items()
        ]
        name = f"{task[0]} ({task[1]})" if task[1] else task[0]
        texts.append(f"on {name} it is {', and '.join(ways)}")
    if not texts:
        return []
    shown = "; ".join(texts[:4]) + (f"; and it is clear on {len(texts) - 4} more" if texts[4:] else "")
    remedy = f"Add --metric {clear[0]['metric']} to see by how much."
    return [f"where B is unclear by its main metric, smooth ones are not: {shown}.\n{remedy}"]
