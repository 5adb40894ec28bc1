"""Says of each task and metric whether it tells anything about a run yet, and so whether it is worth evaluating."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from evalsweep.orchestrator.history import compare, matching, scores, series, smooth
from evalsweep.orchestrator.history.inference import Array
from evalsweep.orchestrator.history.pairing import Pairing
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.tasks.errors import InputError

COLUMNS: dict[str, type] = dict.fromkeys(("model", "engine", "engine_key", "task", "metric", "filter", "variant"), str)
COLUMNS |= {"options": object, "label": str, "higher_is_better": bool, "checkpoints": int}
COLUMNS |= dict.fromkeys(("value", "stderr", "chance"), float) | {"above_chance": bool, "above_chance_since": int}
COLUMNS |= dict.fromkeys(("trend", "jitter", "signal_to_noise", "p"), float) | {"verdict": str}

_LEAST_POINTS = 4
_LEAST_RATIO, _LEAST_RATIO_OF_TURN = 3, 5
"""A trend must be this many times the jitter. One from the farthest of many points must be more."""


def measure(database: Database, wanted: Filter, alpha: float, notice: Callable[[str], None]) -> list[Row]:
    """Returns a row for each curve. A task's clearest metric comes first, and so does the clearest task."""
    compare.check_settings(alpha)
    rows = matching.scores_of_runs(database, wanted, notice, main=False)
    if not wanted.metrics:
        rows += scores.read(database, dataclasses.replace(wanted, metrics=list(smooth.METRICS)))
    rows = series.on_curves(series.top_measures(rows, wanted.tasks), "step")
    if not rows:
        raise InputError(
            "none of these checkpoints has a step, so there is no curve.", "Sweep them with --step-pattern."
        )
    reader, names = smooth.SmoothReader(database), series.Names(rows)
    curves = series.grouped(rows, lambda row: (series.line(row), series.measure(row))).values()
    pairing = Pairing(database, alpha)
    found = [
        _row(curve, reader.chance(curve[-1]), pairing, alpha) | {"label": names.options(curve[-1])} for curve in curves
    ]

    def clarity(row: Row) -> tuple[bool, float]:
        return row["verdict"] not in ("improving", "worsening"), -(row["signal_to_noise"] or 0)

    tasks = series.grouped(sorted(found, key=clarity), lambda row: (series.line(row), row["variant"])).values()
    return [
        {name: row[name] for name in COLUMNS}
        for task in sorted(tasks, key=lambda rows: rows[0]["model"])
        for row in task
    ]


def jitter(steps: Array, values: Array) -> float:
    """Returns the standard deviation of a point about the line through its neighbours, as Gasser and others scale it.

    A smooth trend does not count towards it, however steep, and nor does uneven spacing. It is taken from the median,
    so that one sudden drop does not either.
    """
    before = (steps[2:] - steps[1:-1]) / (steps[2:] - steps[:-2])
    residuals = before * values[:-2] + (1 - before) * values[2:] - values[1:-1]
    scaled = np.abs(residuals) / np.sqrt(before**2 + (1 - before) ** 2 + 1)
    # A count of right answers often stays the same, and then the median is 0.
    return float(np.median(scaled) / special.ndtri(0.75) or np.sqrt(np.mean(scaled**2)))


def _row(curve: Sequence[Row], chance: float | None, pairing: Pairing, alpha: float) -> Row:
    last = curve[-1]
    tests = [None if chance is None else _is_above(row, chance, alpha) for row in curve]
    since = next((row["step"] for place, row in enumerate(curve) if all(tests[place:])), None)
    row = last | {"checkpoints": len(curve), "chance": chance, "above_chance": tests[-1], "above_chance_since": since}
    row |= dict.fromkeys(("trend", "jitter", "signal_to_noise", "p")) | {"verdict": "too few"}
    if len(curve) >= _LEAST_POINTS:
        row |= _trend(curve, pairing, alpha)
    if (
        chance is not None
        and tests[-1] is False
        and not any(_is_above(one, chance, alpha / len(curve)) for one in curve)
    ):
        row["verdict"] = "at chance"
    return row


def _trend(curve: Sequence[Row], pairing: Pairing, alpha: float) -> Row:
    """Tests the change since the first checkpoint, or else since the farthest, as of a run that has collapsed."""
    last = curve[-1]
    spread = jitter(*(np.array([point[name] for point in curve], dtype=float) for name in ("step", "value")))
    farthest = max(curve[:-1], key=lambda point: abs(point["value"] - last["value"]))
    tried = []
    for start, looks, ratio in ((curve[0], 1, _LEAST_RATIO), (farthest, len(curve) - 1, _LEAST_RATIO_OF_TURN)):
        trend, p = last["value"] - start["value"], pairing.contrast(start, last).difference.p
        found: Row = {"trend": trend, "jitter": spread, "p": None if p is None else min(1, p * looks)}
        found["signal_to_noise"] = abs(trend) / spread if spread > 1e-9 * abs(trend) else None
        if abs(trend) > ratio * spread and (p is None or found["p"] < alpha):
            return found | {"verdict": "improving" if series.sign(last) * trend > 0 else "worsening"}
        tried.append(found)
    return tried[0] | {"verdict": "flat"}


def _is_above(row: Row, chance: float, alpha: float) -> bool | None:
    """The test is exact for a count of right answers."""
    value, stderr, n = row["value"], row["stderr"], row["n"]
    if value <= chance:
        return False
    if n and not row.get("parts") and math.isclose(right := value * n, round(right), abs_tol=1e-6) and value <= 1:
        return bool(special.bdtrc(round(right) - 1, n, chance) < alpha)
    return None if stderr is None else bool(value - chance > special.ndtri(1 - alpha) * stderr)
