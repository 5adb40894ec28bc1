"""Tells which of a task's metrics are plain means over its samples, before any response is known."""

import math
import statistics
from collections.abc import Mapping
from typing import Any

from evalsweep.tasks.definitions import Task
from evalsweep.tasks.harness.lengths import length_of
from evalsweep.tasks.harness.scoring import build_on
from evalsweep.tasks.repeats import sizes
from evalsweep.tasks.samples import Sample, thaw

_PROBES = ([0.0, 1.0, 1.0, 0.25, 0.125], [1.0], [0.5, 0.0, 0.0])


def declared_metrics(
    task: Task, options: Mapping[str, Any], sample: Sample
) -> tuple[dict[str, tuple[bool, bool]], list[str]]:
    """Says of each metric whether it is a mean, and whether higher is better. Also returns the filters' names."""
    built = build_on(task, [thaw(sample.doc)])
    directions = built.higher_is_better()
    metrics = {name: (_is_mean(one), directions.get(name) is not False) for name, one in built.aggregation().items()}
    if length := length_of(task):
        metrics = {str(length): (True, True)}
    if repeats := options.get("repeats"):
        metrics |= dict.fromkeys([f"maj@{repeats}", *(f"pass@{k}" for k in sizes(repeats))], (True, True))
    return metrics, [entry["name"] for entry in task.config.get("filter_list") or ()] or ["none"]


def _is_mean(aggregate: Any) -> bool:
    """Tasks bring many functions of their own that are means, so it is tried on some numbers."""
    try:
        return all(math.isclose(aggregate(list(probe)), statistics.fmean(probe)) for probe in _PROBES)
    except Exception:
        return False
