"""Takes a job's tasks from answered to committed: has them scored, stores the results, and averages their groups."""

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.forks import CallFailed
from evalsweep.orchestrator.outcome import Problems
from evalsweep.orchestrator.plan import scoring_files
from evalsweep.orchestrator.plan.jobs import Job, PlannedResult
from evalsweep.orchestrator.plan.pending import has_names_of
from evalsweep.orchestrator.plan.prepare import group_keys
from evalsweep.orchestrator.scoring.scorer import Scored, ScoreGroup, ScoreTask, Scoring, Sealed, WarmScorer
from evalsweep.orchestrator.store import records, results
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.orchestrator.store.records import Record
from evalsweep.orchestrator.store.responses import Scope
from evalsweep.orchestrator.task_process import TaskProcess
from evalsweep.orchestrator.text import relative
from evalsweep.tasks.definitions import Group, Task
from evalsweep.tasks.errors import HUB_CODE_REMEDY, InputError, needs_hub_code


@dataclass(slots=True, eq=False)
class JobResults:
    """It tracks which of a job's results are in the store, and which are being scored."""

    job: Job
    ids: dict[tuple[str, str], int] = field(default_factory=dict)
    """It has the id of each stored result, under its planned task hash and variant."""
    stored_keys: dict[tuple[str, str], tuple[str, str]] = field(default_factory=dict)
    """It has the keys that each new result got, under those planned. They differ if scoring read files unforeseen."""
    scoring: int = 0
    averaged: set[PlannedResult] = field(default_factory=set)
    """These groups have been sent to the scorer."""
    successor: "JobResults | None" = None
    """If the checkpoint was written again, these are the results of its newer files."""
    errors: list[InputError] = field(default_factory=list)
    """They say why it lacks results."""

    def report(self, error: InputError, problems: Problems) -> None:
        self.errors.append(error)
        problems.add(error, of_input=False)

    @property
    def are_complete(self) -> bool:
        return len(self.ids) == len(self.job.results)

    def current_ids(self) -> list[int]:
        return [result for (_, variant), result in self.ids.items() if not self.is_outdated(variant)]

    def is_outdated(self, variant: str) -> bool:
        """Tells whether the checkpoint's newer files already have a result of this variant, which must stay current."""
        if (newer := self.successor) is None:
            return False
        has_it = newer.job.engine.key == self.job.engine.key and variant in (other for _, other in newer.ids)
        return has_it or newer.is_outdated(variant)


@dataclass(frozen=True, slots=True)
class ScoringEnded:
    results: JobResults
    planned: PlannedResult
    future: Future[Any]


class Recorder:
    def __init__(
        self,
        database: Database,
        process: TaskProcess,
        run_id: int,
        timeout: float,
        problems: Problems,
        deliver: Callable[[ScoringEnded], None],
        notice: Callable[[str], None],
    ) -> None:
        self._notice = functools.cache(notice)
        self._database = database
        self._process = process
        self._run_id = run_id
        self._timeout = timeout
        self._problems = problems
        self._deliver = deliver
        self._fresh: list[int] = []

    def take_fresh(self) -> list[int]:
        """Returns the results that have been stored or taken over since the last call."""
        fresh, self._fresh = self._fresh, []
        return fresh

    def warm(self) -> None:
        self._process.submit(WarmScorer())

    def adopt(self, job_results: JobResults, in_store: Mapping[PlannedResult, results.Stored]) -> None:
        """Takes over what the store already has, which for a copied checkpoint is under another name."""
        job = job_results.job
        for planned, stored in in_store.items():
            if not has_names_of(stored, job, planned):
                self._add_without_responses(job_results, planned, self._read(stored.id))
                continue
            is_stale = not stored.is_current or stored.path != job.checkpoint.path
            if is_stale and not job_results.is_outdated(planned.variant):
                results.make_current(self._database, stored.id, job.checkpoint.path)
            job_results.ids[planned.keys] = stored.id
            self._fresh.append(stored.id)
        self._average_groups(job_results)

    def score(self, job_results: JobResults, planned: PlannedResult, scope: Scope) -> None:
        """Starts scoring a task whose responses are all in the store. A `ScoringEnded` is delivered for `commit`."""
        assert isinstance(planned.task, Task) and planned.prepared
        blank = blank_record(job_results.job, planned)
        call = ScoreTask(self._database.folder, scope, planned.task, planned.prepared, blank, self._timeout)
        self._submit(job_results, planned, call)

    def commit(self, ended: ScoringEnded) -> None:
        job_results, planned = ended.results, ended.planned
        job_results.scoring -= 1
        try:
            scored: Sealed | Scored = ended.future.result()
        except (CallFailed, InputError) as error:
            job_results.report(not_scored(job_results.job, planned.task.name, error, self._process.log), self._problems)
            return
        if scored.caveat:
            self._notice(scored.caveat)
        if isinstance(scored, Sealed):
            assert isinstance(planned.task, Task)
            # First, so that no kill can leave a result whose files are unknown.
            if scoring_files.may_have(planned.task):
                scoring_files.remember(Memory(self._database), planned.task, scored.scoring_files)
            self._add(job_results, planned, scored.record, scored.record.task["shards"])
        else:
            self._add_without_responses(job_results, planned, scored)
        self._average_groups(job_results)

    def _read(self, result: int) -> Scored:
        return Scored(*results.read(self._database, result))

    def _add_without_responses(self, job_results: JobResults, planned: PlannedResult, scored: Scored) -> None:
        """Stores a group's average, or a copy's result, whose responses are in another result's file."""
        job, blank = job_results.job, blank_record(job_results.job, planned)
        if isinstance(planned.task, Group):
            members = [job_results.stored_keys.get(member.keys, member.keys) for member in planned.members]
            blank = blank.rekeyed(*group_keys(planned.task, members), members=[task_hash for task_hash, _ in members])
        record = scored.fill(blank, records.new_name(job.fingerprint, blank.result["task_hash"], ".json"))
        records.write(self._database.folder, record)
        self._add(job_results, planned, record, ())

    def _add(self, job_results: JobResults, planned: PlannedResult, record: Record, shards: Sequence[str]) -> None:
        outdated = job_results.is_outdated(planned.variant)
        result = results.add(self._database, record, self._run_id, shards, outdated=outdated)
        job_results.ids[planned.keys] = result
        job_results.stored_keys[planned.keys] = record.result["task_hash"], record.result["variant"]
        self._fresh.append(result)

    def _average_groups(self, job_results: JobResults) -> None:
        ids = job_results.ids
        for planned in job_results.job.results:
            if not isinstance(planned.task, Group) or planned.keys in ids or planned in job_results.averaged:
                continue
            if all(member.keys in ids for member in planned.members):
                members = {member.task.name: self._read(ids[member.keys]) for member in planned.members}
                job_results.averaged.add(planned)
                self._submit(job_results, planned, ScoreGroup(planned.task, members, self._timeout))

    def _submit(self, job_results: JobResults, planned: PlannedResult, call: Scoring[Any]) -> None:
        job_results.scoring += 1
        future = self._process.submit(call)
        future.add_done_callback(lambda _: self._deliver(ScoringEnded(job_results, planned, future)))


def not_scored(job: Job, task: str, error: CallFailed | InputError, log: Path) -> InputError:
    cause, remedy = (error.cause, error.remedy) if isinstance(error, InputError) else (str(error), "")
    if needs_hub_code(cause):
        remedy = HUB_CODE_REMEDY
    trace = f" The log {relative(str(log))} has the full trace." if isinstance(error, CallFailed) else ""
    return InputError(
        f"{task} could not be scored for {job.checkpoint.label}: {relative(cause).rstrip('.')}.",
        remedy or f"Its responses are kept. Mend the task and run again.{trace}",
    )


def blank_record(job: Job, planned: PlannedResult) -> Record:
    """Returns as much of the record as is known before scoring."""
    prepared = planned.frozen
    result = job.names() | {
        "task": planned.task.name,
        "task_hash": planned.task_hash,
        "variant": planned.variant,
        "options": planned.options,
        "window": planned.window,
    }
    task = {
        "definition": prepared.code if prepared else planned.task.digest(),
        "data": prepared.data if prepared else None,
        "prompting": planned.task.prompting() if isinstance(planned.task, Task) else None,
        "total": prepared.total if prepared else None,
        "shards": prepared.shards if prepared else [],
        "members": [member.task_hash for member in planned.members],
    }
    task |= {"prompting": planned.dialogue.prepared.asked} if planned.dialogue else {}
    files = {name: digest.sha256 for name, digest in job.digests.items()}
    return Record("", result, files, dict(job.engine.identity), task, [], None)
