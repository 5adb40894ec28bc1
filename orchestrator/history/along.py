"""Compares two training runs wherever both have a checkpoint, and gives one verdict for each task.

A run's checkpoints are much alike, so ten that agree are not ten pieces of evidence. The verdict therefore averages
each document's difference over the checkpoints, and tests those averages across the documents.
"""

import bisect
import dataclasses
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from evalsweep.orchestrator.history import axes, compare, hints, inference, matching, scores, series
from evalsweep.orchestrator.history.axes import Axis
from evalsweep.orchestrator.history.inference import Array, Difference
from evalsweep.orchestrator.history.matching import Pair
from evalsweep.orchestrator.history.pairing import Contrast, MatchedSamples
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.orchestrator.text import listed
from evalsweep.tasks.errors import InputError

COLUMNS = compare.COLUMNS | {"step": int, "tokens": int, "flops": float, "overall": object}

_NEAR = 0.01
"""Runs with unlike batches never meet exactly. Tokens or FLOPs that differ by less than this share count as equal."""


@dataclass(frozen=True, slots=True)
class RunComparison:
    rows: list[Row]
    """Each has its task's verdict, as `overall`."""
    notices: list[str]
    undecided: list[str]


def compare_runs(
    database: Database,
    a: str,
    b: str | None,
    against: str | None,
    axis: Axis,
    wanted: Filter,
    *,
    alpha: float,
    margin: float,
) -> RunComparison:
    compare.check_settings(alpha, margin)
    if b is None or against:
        raise InputError("--along takes two models.", "Name both, and leave out --against.")
    notices: list[str] = []
    sides = [matching.scores_of_model(database, name, wanted, notices.append) for name in (a, b)]
    for name, rows in zip((a, b), sides, strict=True):
        axes.check_known(rows, axis, name)
    if not (curves := paired_curves(sides[0], sides[1], axis, wanted)):
        spans = [[row[axis] for row in rows if row[axis] is not None] for rows in sides]
        (first, last), (other_first, other_last) = ((min(span), max(span)) for span in spans)
        raise InputError(
            f"{a} ({axis} {first:,} to {last:,}) and {b} ({other_first:,} to {other_last:,}) "
            f"have no task at the same {axis}.",
            "`evalsweep scores --plot` draws both. Compare two of their checkpoints, as MODEL@STEP.",
        )
    compared = {curve[0][1]["task"] for curve in curves}
    had = {row["task"] for rows in sides for row in matching.leading(rows, wanted) if not series.is_speed(row)}
    if left_out := sorted(had - compared):
        notices.append(f"left out, since the two do not have them at the same {axis}: {listed(left_out)}.")
    notices += (misspelt := scores.unmatched(wanted, sides[0] + sides[1]))
    comparison = compare_curves(database, curves, alpha=alpha, margin=margin)
    verdicts = {series.measure(row): row["overall"]["verdict"] for row in comparison.rows}
    unclear = [curve for curve in curves if verdicts[series.measure(curve[0][1])] == "unclear"]
    if not wanted.metrics and unclear:
        notices += _smooth_hints(database, unclear, alpha)
    undecided = [*comparison.undecided, *left_out, *(["a name that matches nothing"] if misspelt else [])]
    if scores.diverged(database, dataclasses.replace(wanted, models=[sides[1][0]["model"]])):
        undecided.append(f"the checkpoints of {b} that have diverged")
    return RunComparison(comparison.rows, list(dict.fromkeys([*notices, *comparison.notices])), undecided)


def paired_curves(a: Sequence[Row], b: Sequence[Row], axis: Axis, wanted: Filter) -> list[list[Pair]]:
    """Returns, for each measure, the pairs of scores that lie at the same place."""
    at_a, at_b = (series.grouped(series.on_curves(rows, axis), lambda row: row[axis]) for rows in (a, b))
    pairs = [
        pair
        for place_a, place_b in _meetings(sorted(at_a), sorted(at_b), 0 if axis == "step" else _NEAR)
        for pair in matching.pairs(at_a[place_a], at_b[place_b], wanted)
        if not series.is_speed(pair[1])
    ]
    curves: dict[object, list[Pair]] = {}
    for pair in pairs:
        curves.setdefault(tuple((series.measure(row), row["engine_key"]) for row in pair), []).append(pair)
    return sorted(curves.values(), key=lambda curve: (curve[0][1]["task"], curve[0][1]["length"] or 0))


def compare_curves(
    database: Database, curves: Sequence[Sequence[Pair]], *, alpha: float = 0.05, margin: float = 0
) -> RunComparison:
    comparison = compare.compare_pairs(
        database, [pair for curve in curves for pair in curve], alpha=alpha, margin=margin
    )
    points = iter(zip(comparison.rows, comparison.contrasts, strict=True))
    by_curve = [[next(points) for _ in curve] for curve in curves]
    differences = [overall([contrast for _, contrast in of_curve], alpha) for of_curve in by_curve]
    rows, undecided = [], []
    adjusted = inference.holm([difference.p for difference in differences])
    for curve, of_curve, difference, p in zip(curves, by_curve, differences, adjusted, strict=True):
        gain = series.sign(curve[0][1]) * difference.value
        verdict = compare.verdict_of(p, alpha, gain)
        summary: Row = {"points": len(curve), "difference": difference.value}
        summary |= {"low": difference.low, "high": difference.high}
        summary |= {"test": difference.test, "p": difference.p, "p_holm": p, "verdict": verdict}
        # A run that was ahead for long and ends behind is not simply better.
        if {row["verdict"] for row, _ in of_curve} >= {"better", "worse"}:
            summary["verdict"] = "mixed"
        summary["regression"] = (verdict == "worse" and -gain > margin) or of_curve[-1][0]["regression"]
        if (p is None and -gain > margin) or not matching.are_alike(*curve[0]):
            undecided.append(curve[0][1]["task"])
        for (_, b), (row, _) in zip(curve, of_curve, strict=True):
            rows.append(row | {name: b[name] for name in ("step", "tokens", "flops")} | {"overall": summary})
    return RunComparison(rows, comparison.notices, undecided)


def overall(contrasts: Sequence[Contrast], alpha: float) -> Difference:
    """Tests the mean of one task's differences."""
    if len(contrasts) == 1:
        return contrasts[0].difference
    mean = statistics.fmean(contrast.difference.value for contrast in contrasts)
    tasks = [[match.b.row["task"] for match in contrast.matches] for contrast in contrasts]
    if all(contrast.weights and names == tasks[0] for contrast, names in zip(contrasts, tasks, strict=True)):
        changes = [_mean_changes(matches) for matches in zip(*(one.matches for one in contrasts), strict=True)]
        if all(map(len, changes)):
            difference = inference.stratified(changes, contrasts[0].weights, alpha)
            if not contrasts[0].matches[0].b.is_log:
                return difference
            level = statistics.geometric_mean(contrast.a for contrast in contrasts)
            return inference.exponentiated(difference, level, level * math.exp(min(difference.value, 700)))
    # Without documents in common, the checkpoints are taken to err all alike, which is the worst that they can do.
    stderrs = [contrast.difference.stderr for contrast in contrasts]
    return inference.unpaired(
        mean, [None if None in stderrs else statistics.fmean(filter(None, stderrs) or [0])], alpha
    )


def _mean_changes(matches: Sequence[MatchedSamples]) -> Array:
    """Returns each document's change, averaged over the checkpoints, for the documents that all of them have."""
    changes = [dict(zip(match.keys, match.changes().tolist(), strict=True)) for match in matches]
    shared = [key for key in changes[0] if all(key in others for others in changes)]
    means: Array = np.array([[of_point[key] for key in shared] for of_point in changes]).mean(axis=0)
    return means


def _meetings(a: Sequence[float], b: Sequence[float], near: float) -> Iterator[tuple[float, float]]:
    """Yields the places that are each other's nearest, and near enough."""

    def nearest(places: Sequence[float], place: float) -> float:
        after = bisect.bisect(places, place)
        return min(places[max(0, after - 1) : after + 1], key=lambda other: abs(other - place))

    for place in a if b else ():
        other = nearest(b, place)
        if abs(other - place) <= near * max(other, place) and nearest(a, other) == place:
            yield place, other


def _smooth_hints(database: Database, curves: Sequence[Sequence[Pair]], alpha: float) -> list[str]:
    smoothed = hints.smooth_curves(database, curves)
    return hints.notices([row | row["overall"] for row in compare_curves(database, smoothed, alpha=alpha).rows])
