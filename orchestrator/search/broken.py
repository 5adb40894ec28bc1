"""Gathers the samples that got worse across a drop, among those that the bisection has asked of both checkpoints."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from evalsweep.orchestrator.driver.steering import Steering
from evalsweep.orchestrator.history import excerpts, samples
from evalsweep.orchestrator.plan.jobs import Job
from evalsweep.orchestrator.policies.bisect import Drop
from evalsweep.orchestrator.scoring.marking import answered_samples
from evalsweep.orchestrator.scoring.objective import Objective, tasks_of
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.responses import Scope

_MOST, _EXCERPT = 100, 1500


def of_drop(
    database: Database, since: int, drop: Drop, steering: Steering, objective: Objective, jobs: Sequence[Job]
) -> dict[str, Any]:
    """Returns how many `broke`, and as `broken` those that lost the most."""
    if drop.after in steering.diverged:
        return {}
    marks = [steering.rounds.marks[number] for number in (drop.before, drop.after)]
    shared = min(map(len, marks))
    losses = marks[0][:shared] - marks[1][:shared]
    worst = [rank for rank in np.argsort(-losses, kind="stable")[:_MOST].tolist() if losses[rank] > 0]
    found = {}
    for task, (term, ranks) in enumerate(zip(objective.terms, objective.ranks, strict=True)):
        places = np.flatnonzero(np.isin(ranks, worst)).tolist()
        sides = [_rows(database, since, jobs[number], task, places) for number in (drop.before, drop.after)]
        for place, before, after in zip(places, *sides, strict=True):
            rank = int(ranks[place])
            found[rank] = {
                "task": term.task,
                "doc_id": after["doc_id"],
                "prompt": excerpts.end(after["prompt"], _EXCERPT),
                "target": excerpts.start(excerpts.target(after), _EXCERPT),
                "answers": [excerpts.end(excerpts.response(row), _EXCERPT) for row in (before, after)],
                "marks": [float(side[rank] / objective.factor(term)) + 0.0 for side in marks],
            }
    return {"broke": int((losses > 0).sum()), "broken": [found[rank] for rank in worst]}


def _rows(database: Database, since: int, job: Job, task: int, places: Sequence[int]) -> list[dict[str, Any]]:
    prepared = tasks_of(job)[task].prepared
    assert prepared
    answered = answered_samples(database, Scope(*job.response_keys, since), prepared, places)
    return [samples.exchange(sample, responses) for sample, responses in zip(*answered, strict=True)]
