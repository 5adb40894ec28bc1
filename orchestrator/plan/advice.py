"""Gives notice of what may be a mistake, but is not certain enough to refuse."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.checkpoints.discovery import Checkpoint
from evalsweep.orchestrator.plan.jobs import Job
from evalsweep.orchestrator.store import results, sightings
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.sweep.spec import Sweep
from evalsweep.orchestrator.text import label, listed
from evalsweep.tasks.definitions import Task
from evalsweep.tasks.errors import HUB_CODE_REMEDY
from evalsweep.workers.storage.addresses import is_address


def notices(
    database: Database, sweep: Sweep, checkpoints: Sequence[Checkpoint], tasks: Sequence[Task]
) -> Iterator[str]:
    unnamed = {checkpoint.model: checkpoint for checkpoint in checkpoints if not checkpoint.spec.model}
    for checkpoint in unnamed.values():
        other = results.latest_path(database, checkpoint.model)
        is_there = other and (is_address(other) or (Path(other).is_absolute() and Path(other).exists()))
        if other and is_there and not other.startswith(checkpoint.origin):
            yield (
                f"the model '{checkpoint.model}' already has results from {other}.\n"
                f"If {checkpoint.origin} is another training run, name it with --model."
            )
    if sweep.stage and any(is_address(entry.path) for entry in sweep.checkpoints):
        yield "--stage has no effect on checkpoints in a bucket, which must stay there until they are done."
    for task in [] if sweep.trust_remote_code else tasks:
        if not results.has_task(database, task.name) and task.mentions_hub_code():
            yield f"{task.name} may need code from the hub to be scored.\n{HUB_CODE_REMEDY}"
            break
    present = {(checkpoint.model, checkpoint.name) for checkpoint in checkpoints}
    models = {model for model, _ in present}
    gaps = [gap for of_run in sightings.gaps(database).values() for gap in of_run if gap["model"] in models]
    lost = [gap for gap in gaps if gap["state"] == "lost" and (gap["model"], gap["checkpoint"]) not in present]
    if labels := [label(gap["model"], gap["checkpoint"], gap["step"]) for gap in lost]:
        yield f"an earlier run left gaps that cannot be filled, since the checkpoints are gone: {listed(labels)}."


def unused_options(jobs: Sequence[Job]) -> Iterator[str]:
    """Yields one notice for each option and reason, however many tasks and checkpoints it concerns."""
    places: dict[tuple[str, str], tuple[dict[str, None], dict[str, None]]] = {}
    for job in jobs:
        for planned in job.results:
            for flag_and_reason in planned.frozen.unused.items() if planned.frozen else ():
                tasks, models = places.setdefault(flag_and_reason, ({}, {}))
                tasks[planned.task.name] = models[job.checkpoint.model] = None
    for (flag, reason), (tasks, models) in places.items():
        yield f"{flag} has no effect on {listed(list(tasks), 3)} for {listed(list(models), 3)}: {reason}."


def undefined_scores(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    undefined = (row for row in rows if row["value"] is None and row["metric"] != "bypass")
    if names := list(dict.fromkeys(f"{row['task']}'s {row['metric']}" for row in undefined)):
        yield f"some scores are undefined, and shown as n/a: {listed(names, 3)}.\n`evalsweep samples` has each mark."
