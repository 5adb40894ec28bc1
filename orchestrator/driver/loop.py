"""The driver's loop: carries out the scheduler's actions, and saves what the workers send back."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from evalsweep.orchestrator.cluster import Cluster
from evalsweep.orchestrator.driver.jobs import Roster
from evalsweep.orchestrator.driver.losses import Losses
from evalsweep.orchestrator.driver.progress import Tally
from evalsweep.orchestrator.driver.workers import Crew
from evalsweep.orchestrator.outcome import Problems
from evalsweep.orchestrator.plan.jobs import Job, PlannedResult
from evalsweep.orchestrator.plan.pending import PendingRequests
from evalsweep.orchestrator.scheduler import scheduler as plans
from evalsweep.orchestrator.scheduler.recovery import Recovery
from evalsweep.orchestrator.scoring.recorder import Recorder, ScoringEnded
from evalsweep.orchestrator.signals import Signals
from evalsweep.orchestrator.store import responses, shards
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.orchestrator.sweep.spec import Sweep
from evalsweep.orchestrator.text import duration
from evalsweep.orchestrator.trackers.publisher import Publisher
from evalsweep.orchestrator.watch.intake import Admitted, Intake, Rejected
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Failure, Response
from evalsweep.workers import messages

_SAVE_SECONDS = 0.5
_PARDON_SECONDS = 900
_SHARDS_HELD = 8


@dataclass(frozen=True, slots=True)
class Parts:
    """What the loop works with."""

    database: Database
    cluster: Cluster
    recorder: Recorder
    publisher: Publisher
    tally: Tally
    problems: Problems
    signals: Signals
    events: SimpleQueue[Any]
    log: Path


class _PoolStopped(Exception):
    pass


class Driver:
    def __init__(self, parts: Parts, sweep: Sweep, since: int) -> None:
        self._parts = parts
        self._sweep = sweep
        self._since = since
        self._tally = parts.tally
        self._notice = functools.cache(parts.tally.display.notice)
        self._memory = Memory(parts.database)
        self._scheduler = plans.Scheduler()
        self._recovery = Recovery(self._scheduler)
        self._roster = Roster(parts.database, parts.recorder, parts.tally, parts.problems)
        self._jobs = self._roster.jobs
        self._crew = Crew(parts.cluster, self._scheduler, parts.tally, swap=sweep.swap, idle=sweep.idle_release)
        self._losses = Losses(self._scheduler, self._recovery, self._crew, parts.log, parts.tally)
        self._ledgers: dict[int, PendingRequests] = {}
        """Of the jobs that are open."""
        self._hashing: dict[int, float] = {}
        """The jobs being hashed, each with the seconds since one of its files was."""
        self._failures: dict[int, dict[PlannedResult, list[str]]] = {}
        self._unsaved: list[tuple[responses.Scope, list[Response]]] = []
        self._requests = functools.lru_cache(_SHARDS_HELD)(
            functools.partial(shards.read_requests, parts.database.folder)
        )
        self._warm_scorer = functools.cache(parts.recorder.warm)
        self._saved = self._pardoned = self._staffed = self._worked = time.monotonic()

    def run(self, jobs: Sequence[Job], intake: Intake | None) -> bool:
        """Returns whether it came to its end, and was not interrupted. An intake brings further jobs."""
        parts = self._parts
        try:
            for job in jobs:
                self._admit(Admitted(job))
            while not parts.signals.received:
                self._dispatch()
                if self._roster.active or parts.recorder.scoring:
                    self._worked = time.monotonic()
                elif not intake or (intake.is_over(self._worked) and parts.events.empty()):
                    return True
                self._handle_waiting(_SAVE_SECONDS / 2)
                if time.monotonic() - self._saved >= _SAVE_SECONDS:
                    self._tend()
            self._handle_waiting(0)
        except _PoolStopped as stopped:
            parts.problems.add(str(stopped), of_input=False)
            while parts.recorder.scoring and not parts.signals.received:
                if isinstance(event := parts.events.get(), ScoringEnded):
                    parts.recorder.commit(event)
        finally:
            self._settle()
        return not parts.signals.received

    def _settle(self) -> None:
        self._save()
        self._roster.settle()
        self._parts.publisher.publish(self._parts.recorder.take_fresh())

    def _tend(self) -> None:
        self._saved = now = time.monotonic()
        self._settle()
        self._tally.publish()
        for number in self._roster.claims.freed():
            self._scheduler.add(number, hashed=True, first=True)
        self._crew.release_idle()
        self._parts.cluster.demand(self._scheduler.unserved)
        self._time_hashing()
        if not self._scheduler.available or now - self._pardoned > _PARDON_SECONDS:
            self._recovery.pardon()
            self._pardoned = now
        if self._scheduler.available or self._scheduler.finished or self._sweep.watch:
            self._staffed = now
        elif now - self._staffed > self._sweep.load_timeout:
            raise _PoolStopped(
                f"Ray has had no room for a worker for {duration(self._sweep.load_timeout)}.\n"
                "See `ray status`, then run again to resume. --load-timeout sets how long to wait."
            )

    def _handle_waiting(self, patience: float) -> None:
        try:
            self._handle(self._parts.events.get(timeout=patience))
        except Empty:
            return
        for _ in range(self._parts.events.qsize()):
            self._handle(self._parts.events.get())

    def _save(self) -> None:
        if self._unsaved:
            responses.journal(self._parts.database, self._tally.run_id, self._unsaved)
            self._unsaved = []

    def _admit(self, admitted: Admitted) -> None:
        job = admitted.job
        number = self._roster.admit(job, admitted.replaces)
        if job.hashed and (ledger := PendingRequests(self._parts.database, job, self._since)).complete:
            self._begin(number, ledger)
        else:
            self._scheduler.add(number, hashed=job.hashed, first=admitted.is_new)

    def _dispatch(self) -> None:
        again = True
        while again and not self._parts.signals.received:
            again = False
            for action in self._scheduler.schedule():
                match action:
                    case plans.Hash(job, worker):
                        again |= self._hash(job, worker)
                    case plans.Open(job):
                        self._open(job)
                        again = True
                    case plans.Load(worker, job):
                        self._warm_scorer()
                        self._tally.assigned(worker, job)
                        self._crew.load(worker, self._jobs[job], self._recovery.memory_plans[self._jobs[job].kin])
                    case plans.Send(worker, _, units):
                        requests = {unit.key: self._requests(unit.shard)[unit.row] for unit in units}
                        self._parts.cluster.send(messages.Add(worker, requests))

    def _hash(self, number: int, worker: int) -> bool:
        """Returns whether the files are known by now: from another run, or as another adapter's base."""
        job = self._jobs[number]
        job.digests |= self._memory.known_digests(job.hash_command(number, worker).files)
        if job.hashed and not any(file.repo for file in job.layout.weights.values()):
            self._hashed(messages.Hashed(number, 0))
            return True
        self._hashing[number] = 0
        self._tally.jobs[number].state = "hashing"
        self._parts.cluster.send(job.hash_command(number, worker))
        return False

    def _hashed(self, event: messages.Hashed) -> None:
        number = event.job
        self._hashing.pop(number, None)
        self._tally.hashed(number, event.seconds)
        if not event.fault:
            self._scheduler.hashed(number)
        elif fatal := self._losses.unread(number, self._jobs[number], event.fault, event.node).fatal:
            self._give_up(number, fatal, of_input=True)

    def _time_hashing(self) -> None:
        """Counted in the loop's own turns, so that a suspended job is not taken for a mount that hangs."""
        for number in list(self._hashing) if self._crew.has_started or not self._sweep.ray else []:
            self._hashing[number] += _SAVE_SECONDS
            if self._hashing[number] > self._sweep.load_timeout:
                fault = "no file of it could be read within the --load-timeout.\nCheck its mount, or raise that."
                self._hashed(messages.Hashed(number, 0, fault))

    def _open(self, number: int) -> None:
        job = self._jobs[number]
        for other, twin in self._ledgers.items():
            if (twin.job.fingerprint, twin.job.engine.key) == (job.fingerprint, job.engine.key):
                return self._scheduler.postpone(number, until=other)
        if holder := self._roster.claims.take(number, job):
            self._tally.jobs[number].state = "elsewhere"
            return self._notice(f"{holder} shares this store. This run waits for the checkpoints that it has taken.")
        return self._begin(number, PendingRequests(self._parts.database, job, self._since))

    def _begin(self, number: int, ledger: PendingRequests) -> None:
        units = ledger.expand()
        self._tally.opened(number, reused=ledger.job.requests - len(units), tokens=sum(unit.tokens for unit in units))
        self._parts.recorder.adopt(ledger)
        self._score(ledger, [item for item, left in ledger.left.items() if not left])
        if not units:
            return self._close(number)
        self._ledgers[number] = ledger
        return self._scheduler.opened(number, units)

    def _score(self, ledger: PendingRequests, items: Sequence[PlannedResult]) -> None:
        if items:
            self._save()
        for item in items:
            self._parts.recorder.score(ledger, item)

    def _close(self, number: int) -> None:
        self._save()
        self._scheduler.close(number)
        self._ledgers.pop(number, None)
        self._roster.close(number)
        for item, reasons in self._failures.pop(number, {}).items():
            self._recovery.failed(number)
            self._parts.problems.add(
                f"{item.task.name} has no score for {self._jobs[number].checkpoint.label}: "
                f"{len(reasons):,} request(s) failed ({reasons[0]}).\nRun again to retry only those.",
                of_input=False,
            )

    def _give_up(self, number: int, reason: str, *, of_input: bool) -> None:
        self._roster.fail(number, reason, of_input=of_input)
        self._recovery.failed(number)
        self._crew.abandon(number)
        self._close(number)

    def _handle(self, event: object) -> None:
        match event:
            case ScoringEnded():
                self._parts.recorder.commit(event)
            case Admitted():
                self._admit(event)
            case Rejected(reason):
                self._parts.problems.add(reason)
            case messages.PoolFailed(reason, refused):
                raise InputError(reason) if refused else _PoolStopped(reason)
            case messages.Arranged(workers, nodes):
                self._scheduler.grow(workers)
                self._recovery.nodes = nodes
            case messages.Notice(text):
                self._notice(text)
            case messages.Started():
                self._crew.started(event)
            case messages.Unplaced(worker):
                self._scheduler.left(worker)
                self._crew.lost(worker)
                self._notice(f"worker {worker} is waiting for Ray to have room for it (see `ray status`).")
            # A job whose worker lost its node may be hashed twice, and the second report may come at any time.
            case messages.FileHashed(number, name, digest) if name not in self._jobs[number].digests:
                self._jobs[number].digests[name] = digest
                self._hashing |= {number: 0} if number in self._hashing else {}
                self._memory.remember_digests({self._jobs[number].layout.files[name]: digest})
            case messages.Hashed(number) if number in self._hashing:
                self._hashed(event)
            case messages.Loaded(worker, _, seconds, capacity) if (job := self._crew.job_of(event)) is not None:
                self._scheduler.loaded(worker, capacity, seconds)
                self._recovery.loaded(job)
                self._tally.loaded(job, event)
            case messages.Output() if (job := self._crew.job_of(event)) is not None:
                self._receive(job, event)
            case messages.Lost():
                self._lose(event)

    def _lose(self, event: messages.Lost) -> None:
        number = self._crew.job_of(event)
        damage = None if number is None else self._losses.handle(number, self._jobs[number], event)
        self._crew.lost(event.worker, event.serial)
        if number is None or damage is None:
            return
        if damage.fatal:
            self._give_up(number, damage.fatal, of_input=damage.of_input)
        elif damage.failures:
            self._note_failures(number, damage.failures)
            self._tally.failed(number, len(damage.failures), self._scheduler.tokens_left(number))
            if self._scheduler.is_exhausted(number):
                self._close(number)

    def _note_failures(self, number: int, failures: Sequence[Failure]) -> None:
        for failure in failures:
            for item in self._ledgers[number].waiting_for(failure.key):
                self._failures.setdefault(number, {}).setdefault(item, []).append(failure.reason)

    def _receive(self, number: int, output: messages.Output) -> None:
        ledger = self._ledgers[number]
        answered = [response.key for response in output.responses]
        if answered:
            self._recovery.progressed(number, output.worker)
            self._unsaved.append((ledger.scope, output.responses))
        self._note_failures(number, output.failures)
        keys = [*answered, *(failure.key for failure in output.failures)]
        exhausted = self._scheduler.answered(output.worker, keys, output.seconds)
        self._tally.received(number, output, self._scheduler.tokens_left(number))
        self._score(ledger, ledger.answer(answered))
        if exhausted:
            self._close(number)
