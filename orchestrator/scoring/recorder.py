"""Takes a job's tasks from answered to committed: has them scored, stores the results, and averages their groups."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from evalsweep.orchestrator.outcome import Problems
from evalsweep.orchestrator.plan.jobs import Job, PlannedResult
from evalsweep.orchestrator.plan.pending import PendingRequests
from evalsweep.orchestrator.scoring.scorer import Scored, ScoreGroup, ScoreTask, WarmScorer
from evalsweep.orchestrator.store import records, results, sealed
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.records import Record
from evalsweep.orchestrator.task_process import CallFailed, TaskProcess
from evalsweep.tasks.definitions import Group, Task
from evalsweep.tasks.errors import HUB_CODE_REMEDY, InputError, needs_hub_code


@dataclass(frozen=True, slots=True)
class ScoringEnded:
    job: Job
    item: PlannedResult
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
        self._averaged: set[PlannedResult] = set()
        self._ids: dict[Job, dict[tuple[str, str], int]] = defaultdict(dict)
        self._fresh: list[int] = []
        self.scoring: Counter[Job] = Counter()
        """How many tasks and groups of each job are being scored."""
        self.successors: dict[Job, Job] = {}
        """For a checkpoint that was written again, the job of its newer files."""

    @property
    def result_ids(self) -> list[int]:
        return [
            result for job, own in self._ids.items() for key, result in own.items() if not self._is_outdated(job, key)
        ]

    def take_fresh(self) -> list[int]:
        """The results that have been stored or taken over since the last call."""
        fresh, self._fresh = self._fresh, []
        return fresh

    def has_all(self, job: Job) -> bool:
        return len(self._ids[job]) == len(job.items)

    def warm(self) -> None:
        self._process.submit(WarmScorer())

    def adopt(self, ledger: PendingRequests) -> None:
        """Take over what the store already has, which for a copied checkpoint is under another name."""
        job = ledger.job
        for item, found in ledger.stored.items():
            if not ledger.is_own(item, found):
                self._note(job, item, Scored(*results.read(self._database, found.id)))
                continue
            if (not found.is_current or found.path != job.checkpoint.path) and not self._is_outdated(job, _key(item)):
                results.make_current(self._database, found.id, job.checkpoint.path)
            self._ids[job][_key(item)] = found.id
            self._fresh.append(found.id)
        self._average_groups(job)

    def score(self, ledger: PendingRequests, item: PlannedResult) -> None:
        """The task's responses must all be in the store."""
        assert isinstance(item.task, Task) and item.prepared
        job, store = ledger.job, self._database.folder
        self._submit(
            job, item, ScoreTask(store, ledger.scope, item.task, item.prepared, _blank(job, item), self._timeout)
        )

    def commit(self, ended: ScoringEnded) -> None:
        job, item = ended.job, ended.item
        self.scoring -= Counter([job])
        try:
            scored: Record | Scored = ended.future.result()
        except (CallFailed, InputError) as error:
            cause, remedy = (error.cause, error.remedy) if isinstance(error, InputError) else (str(error), "")
            if needs_hub_code(cause):
                remedy = HUB_CODE_REMEDY
            problem = InputError(
                f"{item.task.name} could not be scored for {job.checkpoint.label}: {cause.rstrip('.')}.",
                remedy or "Its responses are kept. Mend the task and run again.",
            )
            self._problems.add(problem, of_input=False)
            return
        if isinstance(scored, Record):
            keys = sealed.read_keys(self._database.folder / scored.name)
            self._add(job, item, scored, keys)
        else:
            if scored.caveat:
                self._notice(scored.caveat)
            self._note(job, item, scored)
        self._average_groups(job)

    def _note(self, job: Job, item: PlannedResult, scored: Scored) -> None:
        """Store a result that has no sealed file of its own."""
        record = scored.fill(_blank(job, item), records.new_name(job.fingerprint, item.task_hash, ".json"))
        records.write(self._database.folder, record)
        self._add(job, item, record, ())

    def _add(self, job: Job, item: PlannedResult, record: Record, keys: Sequence[str]) -> None:
        outdated = self._is_outdated(job, _key(item))
        self._ids[job][_key(item)] = results.add(self._database, record, self._run_id, keys, outdated=outdated)
        self._fresh.append(self._ids[job][_key(item)])

    def _is_outdated(self, job: Job, key: tuple[str, str]) -> bool:
        """Whether the checkpoint's newer files already have a result of this variant, and so must stay current."""
        if (newer := self.successors.get(job)) is None:
            return False
        has_it = newer.engine.key == job.engine.key and any(key[1] == own for _, own in self._ids.get(newer, ()))
        return has_it or self._is_outdated(newer, key)

    def _average_groups(self, job: Job) -> None:
        ids = self._ids[job]
        for item in job.items:
            if not isinstance(item.task, Group) or _key(item) in ids or item in self._averaged:
                continue
            if all(_key(member) in ids for member in item.members):
                members = {own.task.name: Scored(*results.read(self._database, ids[_key(own)])) for own in item.members}
                self._averaged.add(item)
                self._submit(job, item, ScoreGroup(item.task, members, self._timeout))

    def _submit(self, job: Job, item: PlannedResult, call: Any) -> None:
        self.scoring[job] += 1
        self._process.submit(call).add_done_callback(lambda future: self._deliver(ScoringEnded(job, item, future)))


def _blank(job: Job, item: PlannedResult) -> Record:
    """All of the record that is known before scoring."""
    prepared = item.prepared
    result = job.names() | {
        "task": item.task.name,
        "task_hash": item.task_hash,
        "variant": item.variant,
        "options": item.options,
        "window": item.window,
    }
    task = {
        "definition": prepared.code if prepared else item.task.digest(),
        "data": prepared.data if prepared else None,
        "prompting": item.task.prompting() if isinstance(item.task, Task) else None,
        "total": prepared.total if prepared else None,
        "shards": prepared.shards if prepared else [],
        "members": [member.task_hash for member in item.members],
    }
    files = {name: digest.sha256 for name, digest in job.digests.items()}
    return Record("", result, files, dict(job.engine.identity), task, [], None)


def _key(item: PlannedResult) -> tuple[str, str]:
    return item.task_hash, item.variant
