"""Compares the report's runs with each other, as `compare --along` does, within a bound on the samples read."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from evalsweep.orchestrator.history import along, axes, series
from evalsweep.orchestrator.history.matching import Pair
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.tasks.errors import InputError

_MOST_PAIRS = 10
_MOST_TESTS = 2000
"""No further runs are compared once this many pairs of results have been. Long curves are thinned to keep near it."""
_LEAST_POINTS = 8


@dataclasses.dataclass(slots=True)
class _Comparison:
    """Holds the curves that one choice of metric shows. Several axes often pair the same checkpoints."""

    metric: str
    curves: list[list[Pair]]
    axes: list[str]


def between_runs(
    database: Database,
    rows: Sequence[Row],
    names: series.Names,
    first: Sequence[str],
    wanted: Filter,
    notices: list[str],
) -> list[dict[str, Any]]:
    """The models that are named `first` are compared before the others, and in that order."""
    lines = [line for line in series.grouped(rows, series.line).values() if len({row["step"] for row in line}) > 1]
    lines.sort(key=lambda line: first.index(line[0]["model"]) if line[0]["model"] in first else len(first))
    found: list[dict[str, Any]] = []
    tests = 0
    for a, b in itertools.combinations(lines, 2):
        if tests >= _MOST_TESTS or len(found) == _MOST_PAIRS:
            notices.append("Not every two runs are compared here. Name two with --compare A B.")
            break
        comparisons = list(_comparisons(a, b, wanted))
        costs = [(_tasks_in(curve[0][1]), len(curve)) for one in comparisons for curve in one.curves]
        most = max(_LEAST_POINTS, _MOST_TESTS // max(1, sum(tasks for tasks, _ in costs)))
        tests += sum(tasks * min(points, most) for tasks, points in costs)
        try:
            if curves := [curve for one in comparisons for curve in _compared(database, one, most)]:
                found.append({"a": names.line(a[0]), "b": names.line(b[0]), "curves": curves})
        except InputError as error:
            notices.append(str(error))
    return found


def _comparisons(a: Sequence[Row], b: Sequence[Row], wanted: Filter) -> Iterator[_Comparison]:
    for metric in ("", *dict.fromkeys(row["metric"] for row in b)):
        sides = [[row for row in rows if (row["metric"] == metric if metric else row["main"])] for rows in (a, b)]
        alike: dict[object, _Comparison] = {}
        for axis in axes.NAMES:
            curves = along.paired_curves(sides[0], sides[1], axes.named(axis), wanted)
            key = tuple(row["id"] for curve in curves for pair in curve for row in pair)
            alike.setdefault(key, _Comparison(metric, curves, [])).axes.append(axis)
        yield from (comparison for comparison in alike.values() if comparison.curves)


def _tasks_in(row: Row) -> int:
    return sum(_tasks_in(part) for _, part in row.get("parts", ())) or len(row["members"]) or 1


def _compared(database: Database, comparison: _Comparison, most: int) -> Iterator[dict[str, Any]]:
    thinned = [
        [curve[round(place * (len(curve) - 1) / (most - 1))] for place in range(most)] if len(curve) > most else curve
        for curve in comparison.curves
    ]
    rows = iter(along.compare_curves(database, thinned).rows)
    for curve, whole in zip(thinned, comparison.curves, strict=True):
        first, *_ = points = list(itertools.islice(rows, len(curve)))
        yield {name: first[name] for name in ("task", "label", "overall")} | {
            "metric": comparison.metric,
            "title": series.metric_name(first),
            "sign": series.sign(first),
            "axes": comparison.axes,
            "shared": len(whole),
            "points": [
                {name: row[name] for name in ("b", "low", "high", *axes.NAMES)} | {"value": row["difference"]}
                for row in points
            ],
        }
