"""Marks some of a task's samples in the task process, for a policy. It stores nothing: part of a task is no result."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from evalsweep.orchestrator.history import choices, intervals, smooth
from evalsweep.orchestrator.plan.prepare import Prepared
from evalsweep.orchestrator.scoring.scorer import Scoring, check_unedited, has_code
from evalsweep.orchestrator.store import shards
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.responses import Scope, read_responses
from evalsweep.orchestrator.text import listed
from evalsweep.tasks.definitions import Task
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Response
from evalsweep.tasks.samples import Sample

T = TypeVar("T")


class Measure(NamedTuple):
    metric: str
    filter: str
    sign: int
    samples: int

    @property
    def may_be_bounded(self) -> bool:
        """Its marks are taken to lie between 0 and 1, until one does not."""
        return intervals.may_be_share(self.metric)


def answered_samples(
    database: Database, scope: Scope, prepared: Prepared, places: Sequence[int]
) -> tuple[list[Sample], list[list[Response]]]:
    rows = list(shards.read_some(database.folder, prepared.shards, places))
    found = read_responses(database, scope, {key for _, keys in rows for key in keys}, prepared.shards)
    return [sample for sample, _ in rows], [[found[key] for key in keys] for _, keys in rows]


@dataclass(frozen=True, slots=True)
class _OfTask(Scoring[T]):
    store: Path
    task: Task
    prepared: Prepared
    timeout: float

    @property
    def scorer(self) -> str:
        return self.prepared.task_hash

    @property
    def leaves_no_state(self) -> bool:
        return not has_code(self.task.config) and not self.runs_alone

    @property
    def runs_alone(self) -> bool:
        return bool(self.task.config.get("unsafe_code"))


@dataclass(frozen=True, slots=True)
class FindMeasure(_OfTask[Measure]):
    """Finds the metric before any engine starts, and refuses one that is no mean over samples."""

    metric: str | None
    filter: str | None

    def in_fork(self, scratch: Path, tell: Callable[[Any], None]) -> Measure:
        from evalsweep.tasks.harness.means import declared_metrics

        ((sample, _),) = shards.read_some(self.store, self.prepared.shards, [0])
        metrics, filters = declared_metrics(self.task, self.prepared.options, sample)
        choice_count = sum(request.kind == "loglikelihood" for request in sample.requests)
        for name in list(smooth.METRICS)[: {0: 0, 1: 1}.get(choice_count, 3)]:
            metrics.setdefault(name, (True, smooth.METRICS[name]))
        own = [name for name in metrics if name not in smooth.METRICS]
        metric = self.metric or min(own, key=lambda name: not metrics[name][1], default="")
        means = [name for name, (is_mean, _) in metrics.items() if is_mean]
        remedy = f"Use --metric with one of {listed(means, 8)}." if means else "Sweep it with `evalsweep run`."
        if metric not in metrics:
            raise InputError(f"{self.task.name} has no metric {metric}.", remedy)
        if metric not in means:
            cause = f"{self.task.name}'s {metric} is no mean over samples, so some samples do not bound it."
            raise InputError(cause, remedy)
        if self.filter not in (None, *filters):
            raise InputError(f"{self.task.name} has no filter {self.filter}.", f"It has {listed(filters)}.")
        size = sum(shards.count_samples(self.store, shard) for shard in self.prepared.shards)
        return Measure(metric, self.filter or filters[0], 1 if metrics[metric][1] else -1, size)


@dataclass(frozen=True, slots=True)
class MarkSamples(_OfTask[list[float]]):
    scope: Scope
    measure: Measure
    places: Sequence[int]

    def in_fork(self, scratch: Path, tell: Callable[[Any], None]) -> list[float]:
        from evalsweep.tasks.harness.scoring import mark_samples

        check_unedited(self.task, self.prepared)
        with contextlib.closing(Database(self.store)) as database:
            samples, responses = answered_samples(database, self.scope, self.prepared, self.places)
        marks, metric = [], self.measure.metric
        all_marks = mark_samples(self.task, self.prepared.options, samples, responses)
        for sample, of_sample, marked in zip(samples, responses, all_marks, strict=True):
            metrics = marked[self.measure.filter]["metrics"]
            if metric in smooth.METRICS and metric not in metrics:
                metrics = choices.of_sample(sample, [response.logprob for response in of_sample], metrics.get("acc"))
            if not isinstance(mark := metrics.get(metric), int | float) or not math.isfinite(mark):
                raise InputError(f"sample {sample.doc_id} has no number for its {metric}.", "Name another --metric.")
            marks.append(float(mark))
        return marks
