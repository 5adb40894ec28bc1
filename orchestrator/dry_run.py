"""Stands in for the driver when no engine is to run: says what the planned jobs would compute, or fetches them."""

import functools
import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from evalsweep.orchestrator.driver.display import Display
from evalsweep.orchestrator.history.excerpts import start
from evalsweep.orchestrator.outcome import Outcome, Problems
from evalsweep.orchestrator.plan.jobs import Job, PlannedResult, about
from evalsweep.orchestrator.plan.pending import PendingRequests, indexes_of
from evalsweep.orchestrator.store import results, runs
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.options import as_asked, as_shown
from evalsweep.workers.batches import size


def preview(
    database: Database, jobs: Sequence[Job], since: int, outcome: Outcome, problems: Problems, display: Display
) -> None:
    seconds = []
    dialogues = {planned.task.name for job in jobs for planned in job.results if planned.dialogue}
    for job in jobs:
        if not job.hashed and not all(file.is_here() for file in job.layout.large.values()):
            # It is not worth a download: weights that this store has never read are all but certain to be new.
            outcome.plan += [_row(job, planned, "pending", planned.requests, []) for planned in job.results]
            outcome.requests.total += job.requests
            outcome.tokens.pending += job.tokens
            seconds.append(_estimate(database, job, job.tokens))
        elif not job.hashed:
            display.announce(f"hashing {job.checkpoint.label}")
            try:
                job.digests |= Memory(database).digest(job.layout.large)
            except InputError as refusal:
                problems.add(about(job.checkpoint, refusal))
    jobs = [job for job in jobs if job.hashed]
    indexes = indexes_of(database.folder)
    # A copy of an earlier checkpoint of the sweep will find those responses stored.
    foreseen: dict[tuple[str, str], list[Any]] = defaultdict(list)
    for job in jobs:
        pending, earlier = PendingRequests(database, job, since), foreseen[job.response_keys]
        requests = pending.find(indexes, earlier)
        repeated = [planned for planned, left in pending.left.items() if earlier and not left]
        if requests:
            earlier.append(pending.index.keys)
            pending_tokens = pending.index.costs.of(requests).tokens
            outcome.tokens.pending += pending_tokens
            seconds.append(_estimate(database, job, pending_tokens))
        unplayed = {planned: planned.requests for planned in pending.dialogues}
        outcome.requests.total += job.requests
        outcome.requests.reused += job.requests - size(requests) - sum(unplayed.values())
        past = results.history(database, job.checkpoint.model, job.checkpoint.name)
        for planned in job.results:
            stored = planned in pending.stored
            changed = [] if stored or planned in repeated else _nearest(job, planned, past)
            left = unplayed.get(planned) or pending.left.get(planned, 0)
            outcome.plan.append(_row(job, planned, "stored" if stored else "pending", left, changed))
    if any(row["task"] in dialogues and row["state"] == "pending" for row in outcome.plan):
        display.notice(
            "what a conversation or a judge will be asked shows only as it runs, so its stored answers count as "
            "pending here, and there is no estimate of the time."
        )
        seconds.append(math.nan)
    outcome.worker_hours = None if math.isnan(sum(seconds)) else sum(seconds) / 3600


def fetch(jobs: Sequence[Job], outcome: Outcome, problems: Problems, display: Display) -> None:
    """Downloads the weights that planning has not, so that a run needs no network."""
    notice_once = functools.cache(display.notice)
    for job in jobs:
        try:
            if job.layout.in_bucket:
                notice_once("checkpoints in a bucket are fetched during the run, by the nodes that load them.")
            if missing := [file for file in job.layout.files.values() if not (file.object or file.is_here())]:
                display.announce(f"downloading {job.checkpoint.label}")
                for file in missing:
                    file.locate()
        except InputError as refusal:
            problems.add(about(job.checkpoint, refusal))
        else:
            outcome.requests.total += job.requests


def _estimate(database: Database, job: Job, tokens: int) -> float:
    pace = runs.pace(database, job.checkpoint.model, job.engine.key)
    return pace[0] + pace[1] * tokens if pace else math.nan


def _row(job: Job, planned: PlannedResult, state: str, pending: int, changed: list[str]) -> dict[str, Any]:
    return {
        "model": job.checkpoint.model,
        "checkpoint": job.checkpoint.name,
        "step": job.checkpoint.step,
        "task": planned.task.name,
        "options": as_shown(planned.options),
        "fingerprint": job.fingerprint if job.hashed else None,
        "engine": job.engine.name,
        "engine_key": job.engine.key,
        "task_hash": planned.task_hash,
        "state": state,
        "requests": planned.requests,
        "pending": pending,
        "changed": changed,
    }


def _nearest(job: Job, planned: PlannedResult, past: Sequence[results.Past]) -> list[str]:
    """Returns the differences from the most alike of this checkpoint's results for the task."""
    return min((_changes(job, planned, old) for old in past if old.task == planned.task.name), key=len, default=[])


def _changes(job: Job, planned: PlannedResult, old: results.Past) -> list[str]:
    changes = []
    if old.fingerprint != job.fingerprint:
        files = {name: digest.sha256 for name, digest in job.digests.items()}
        names = sorted(name for name in files.keys() | old.files.keys() if files.get(name) != old.files.get(name))
        changes.append(f"fingerprint ({names[0]}{f' and {len(names) - 1} more' if names[1:] else ''})")
    if old.engine_key != job.engine.key:
        changes.append(f"engine key ({_differences(old.engine, job.engine.identity)})")
    if old.task_hash != planned.task_hash:
        if differences := _differences(as_asked(old.options), as_asked(planned.options)):
            cause = differences
        elif planned.frozen is None:
            cause = "its members"
        elif old.definition != planned.frozen.code:
            cause = "its definition"
        elif old.data != planned.frozen.data:
            cause = "its data"
        else:
            cause = "the window, or Inspect's release" if planned.dialogue else "the chat template or the window"
        changes.append(f"task hash ({cause})")
    return changes


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    def flat(settings: Mapping[str, Any]) -> dict[str, str]:
        merged = {**settings, **settings.get("gen", {})}
        return {name: start(json.dumps(value).strip('"'), 60) for name, value in merged.items() if name != "gen"}

    before, after = flat(old), flat(new)
    names = sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))
    return ", ".join(f"{name}: {before.get(name, 'unset')} -> {after.get(name, 'unset')}" for name in names)
