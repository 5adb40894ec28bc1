"""Finds the checkpoints that have been deleted since they answered a dialogue, so that another judge can score them."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any

from evalsweep.orchestrator.checkpoints.discovery import Checkpoint, absolute
from evalsweep.orchestrator.checkpoints.layout import Layout
from evalsweep.orchestrator.checkpoints.locations import is_named_by
from evalsweep.orchestrator.checkpoints.searching import holds_weights
from evalsweep.orchestrator.plan.dialogues import DialoguePlanner
from evalsweep.orchestrator.plan.engine_choice import EngineChoice
from evalsweep.orchestrator.plan.jobs import Job, PlannedResult
from evalsweep.orchestrator.plan.probe import Facts, TokenizerSource
from evalsweep.orchestrator.plan.selection import Candidate
from evalsweep.orchestrator.store import results
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.sweep.spec import CheckpointSpec, TaskSpec
from evalsweep.tasks.definitions import Task
from evalsweep.workers.checkpoint.files import Digest
from evalsweep.workers.engines.base import Settings


def checkpoints(database: Database, spec: CheckpointSpec, tasks: Sequence[str]) -> list[Checkpoint]:
    """Returns the entry's checkpoints that are gone, and have a result for one of these tasks."""
    entry = absolute(spec.path)
    found = {}
    for row in results.with_answers(database, tasks):
        is_named = is_named_by(row.path, entry)
        if is_named and spec.model in (None, row.model) and not holds_weights(row.path):
            origin = os.path.dirname(row.path)  # noqa: PTH120
            found[row.model, row.checkpoint] = Checkpoint(row.model, row.checkpoint, row.step, row.path, origin, spec)
    return list(found.values())


def jobs(
    database: Database, candidate: Candidate, tasks: Sequence[tuple[TaskSpec, Task]], planner: DialoguePlanner
) -> Iterator[Job]:
    """Yields a job for each engine on which the checkpoint was asked just what one of these dialogues asks."""
    checkpoint = candidate.checkpoint
    by_engine: dict[str, Job] = {}
    for spec, task in tasks:
        asked = planner.prepare(checkpoint.spec, spec, task).asked
        rows = results.with_answers(database, [task.name], checkpoint.model, checkpoint.name)
        rows = [row for row in rows if row.prompting == asked]
        # The rows come oldest first. Answers of weights that were later replaced are history.
        for engine_key, newest in {row.engine_key: row for row in rows}.items():
            job = by_engine.setdefault(engine_key, _job(candidate, newest))
            if job.fingerprint == newest.fingerprint:
                planned = planner.plan(job, spec, task, newest.file)
                assert planned.dialogue
                if "judge" not in planned.dialogue.partners:
                    continue
                job.results.append(_as_stored(planned, [row for row in rows if row.fingerprint == job.fingerprint]))
    yield from (job for job in by_engine.values() if job.results)


def _job(candidate: Candidate, row: Any) -> Job:
    """Returns a job that has the result's keys, and nothing that could be loaded."""
    digests = {name: Digest(sha256, (0, 0, 0)) for name, sha256 in row.files.items()}
    nothing = Layout({}, {}, {}, has_custom_code=False)
    tokenizer = TokenizerSource({}, "", False, None)
    job = Job(candidate.checkpoint, candidate.arguments, nothing, digests, Facts.blank(None), tokenizer)
    settings = Settings("auto", 0, None, False, (), 0, {})
    job.engine = EngineChoice(row.engine["engine"], row.engine_key, row.engine, settings, gpus=0)
    return job


def _as_stored(planned: PlannedResult, rows: Sequence[Any]) -> PlannedResult:
    """A result that this very judge gave while the checkpoint was there has a hash that covers its window."""
    hashes = [row.task_hash for row in rows if row.variant == planned.variant]
    return dataclasses.replace(planned, task_hash=hashes[-1]) if hashes else planned
