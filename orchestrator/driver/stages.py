"""Takes a job through its stages, in the order of the methods: admitted, hashed, opened, loaded, answered, closed."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from evalsweep.orchestrator.driver.context import RunContext
from evalsweep.orchestrator.driver.dialogues import Dialogues
from evalsweep.orchestrator.driver.jobs import ActiveJobs, JobState, Stage
from evalsweep.orchestrator.driver.losses import Damage, Losses
from evalsweep.orchestrator.driver.unsaved import UnsavedResponses
from evalsweep.orchestrator.driver.workers import WorkerStates
from evalsweep.orchestrator.plan import training
from evalsweep.orchestrator.plan.jobs import PlannedResult
from evalsweep.orchestrator.plan.pending import PendingRequests, indexes_of
from evalsweep.orchestrator.scheduler.queue import singly
from evalsweep.orchestrator.scheduler.recovery import Recovery
from evalsweep.orchestrator.scheduler.scheduler import Scheduler
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.orchestrator.sweep.spec import Sweep
from evalsweep.orchestrator.watch.intake import Admitted
from evalsweep.tasks.errors import InputError
from evalsweep.workers import messages
from evalsweep.workers.batches import size
from evalsweep.workers.checkpoint.files import Digest

if TYPE_CHECKING:
    from evalsweep.orchestrator.driver.steering import Steering


@dataclass(frozen=True, slots=True)
class DriverState:
    """This is the state of a run that both the loop and the stages read and change."""

    jobs: ActiveJobs
    workers: WorkerStates
    scheduler: Scheduler
    recovery: Recovery
    dialogues: Dialogues
    unsaved: UnsavedResponses


class Stages:
    def __init__(
        self, run: RunContext, sweep: Sweep, since: int, steering: "Steering | None", shared: DriverState
    ) -> None:
        self._run = run
        self._sweep = sweep
        self._since = since
        self._steering = steering
        self._jobs = shared.jobs
        self._workers = shared.workers
        self._scheduler = shared.scheduler
        self._recovery = shared.recovery
        self._dialogues = shared.dialogues
        self._unsaved = shared.unsaved
        self._progress = run.progress
        self._notice_once = functools.cache(run.display.notice)
        self._memory = Memory(run.database)
        self._indexes = indexes_of(run.database.folder)
        self._losses = Losses(
            self._scheduler, self._recovery, self._workers, run.progress, run.display.notice, run.log, self._sample_of
        )

    def admit(self, admitted: Admitted) -> JobState:
        job = admitted.job
        state = self._jobs.admit(job, admitted.replaces)
        if admitted.is_new:
            self._dialogues.retry_partners()
        if self._steering:
            self._steering.admitted(state)
        else:
            self._progress.admitted(state.meter)
        pending = PendingRequests(self._run.database, job, self._since) if job.hashed else None
        if pending and (pending.all_results_are_stored or job.is_recorded):
            self._queue(state, pending)
            return state
        if admitted.overtakes:
            self._scheduler.unreserve()
        self._scheduler.add(state.number, hashed=job.hashed and not job.layout.in_bucket, first=admitted.is_new)
        # Work that has begun is not overtaken, or a steady stream of checkpoints would keep a judge from ever running.
        for other in self._jobs.at(Stage.WAITING) if admitted.is_new else ():
            if other.is_partner or other.was_opened:
                self._scheduler.promote(other.number)
        return state

    def give_up(self, state: JobState, error: InputError) -> None:
        """Ends a job that is still waiting for its turn."""
        self._suffer(state, Damage(fatal=error))

    def hash(self, state: JobState, worker: int) -> None:
        job = state.job
        # The files may be known by now: from another run, or as another adapter's base.
        job.digests |= self._memory.known_digests(job.hash_command(state.number, worker).files)
        is_remote = job.layout.in_bucket or any(file.repo for file in job.layout.weights.values())
        # Weights are fetched only for requests that are still to be computed.
        if job.hashed and not (is_remote and PendingRequests(self._run.database, job, self._since).find(self._indexes)):
            self.hashed(messages.Hashed(state.number, 0))
        else:
            state.enter(Stage.HASHING)
            state.silent_seconds = 0
            if not self._run.head_start.hands_over_hashing(job, state.number, worker):
                self._run.cluster.send(job.hash_command(state.number, worker))

    def file_hashed(self, state: JobState, name: str, digest: Digest) -> None:
        state.job.digests[name] = digest
        state.silent_seconds = 0
        self._memory.remember_digests({state.job.layout.files[name]: digest})

    def time_hashing(self, tick_seconds: float) -> None:
        """Counts in the loop's own ticks, so that a suspended Slurm job is not taken for a mount that hangs."""
        if self._sweep.ray and not self._workers.any_has_started:
            return
        for state in self._jobs.at(Stage.HASHING):
            state.silent_seconds += tick_seconds
            if state.silent_seconds > self._sweep.load_timeout:
                cause = "no file of it could be read within the --load-timeout."
                self.hashed(messages.Hashed(state.number, 0, InputError(cause, "Check its mount, or raise that.")))

    def hashed(self, event: messages.Hashed) -> None:
        state = self._jobs[event.job]
        state.enter(Stage.WAITING)
        self._progress.hashed(state.meter, event.seconds)
        if event.fault:
            self._suffer(state, self._losses.not_hashed(state, event.fault, event.node))
        elif rewritten := state.job.rewritten:
            cause = f"its {rewritten[0]} was written again, in place, after it was submitted."
            self.give_up(state, InputError(cause, "Save each checkpoint in a folder of its own."))
        else:
            self._scheduler.hashed(state.number)

    def open(self, state: JobState) -> None:
        """Queues the job's requests, unless a copy of its checkpoint is being computed, by this run or another."""
        computing = self._jobs.at(Stage.LOADING, Stage.RUNNING)
        if copy := next((other for other in computing if other.job.response_keys == state.job.response_keys), None):
            self._scheduler.postpone(state.number, until=copy.number)
        # A judge takes no lease: two runs that judge each other's checkpoints would wait for ever.
        elif state.is_partner or state.was_opened:
            self._serve_dialogues(state)
        elif holder := self._jobs.take_lease(state):
            self._notice_once(f"{holder} shares this store. This run waits for the checkpoints that it has taken.")
        else:
            self._queue(state, PendingRequests(self._run.database, state.job, self._since))

    def _queue(self, state: JobState, pending: PendingRequests) -> None:
        requests = pending.find(self._indexes)
        tokens = pending.index.costs.of(requests).tokens if requests else 0
        foreseen = sum(planned.requests for planned in pending.dialogues)
        reused = state.job.requests - size(requests) - foreseen
        self._progress.opened(state, reused=reused, foreseen=foreseen, tokens=tokens)
        state.was_opened = True
        for planned in pending.dialogues:
            self._dialogues.admit(state, planned)
        if self._steering:
            self._steering.opened(state, requests)
            requests = self._steering.release(state, pending, is_awaited=self._scheduler.has_queue)
        if not (state.is_repeat or state.job.is_recorded):
            training.record(self._run.database, state.job)
        self._run.recorder.adopt(state.results, pending.stored)
        self._score(state, pending, [planned for planned, left in pending.left.items() if not left])
        if requests:
            state.pending = pending
            state.enter(Stage.LOADING)
            self._scheduler.opened(state.number, requests, pending.index.costs)
            state.meter.tokens_left = self._scheduler.tokens_left(state.number)
        else:
            self._serve_dialogues(state)

    def _serve_dialogues(self, state: JobState) -> None:
        """Dialogues come after the requests in shards, and keep their engine. A job that has none is closed."""
        self._unsaved.save()
        if not self._dialogues.serve(state):
            self.close(state)
            return
        state.pending = None
        if state.stage is Stage.WAITING:
            state.enter(Stage.LOADING)

    def loaded(self, state: JobState, event: messages.Loaded) -> None:
        state.enter(Stage.RUNNING)
        state.faults.load_attempts = 0
        can_swap = self._sweep.swap and state.job.swap_key is not None
        self._scheduler.loaded(event.worker, event.capacity, event.seconds, swapped=event.swapped, can_swap=can_swap)
        self._workers.loaded(event)
        if self._steering:
            self._steering.loaded(event, can_swap=can_swap)
        self._progress.loaded(state, event, self._workers[event.worker].node)

    def receive(self, state: JobState, output: messages.Output) -> None:
        pending = state.pending
        if answered := output.answered:
            state.has_answers = True
            self._recovery.progressed(state.faults, output.worker)
        if pending:
            self._unsaved.add(pending.scope, output.answers)
        else:
            self._dialogues.answered(state, output)
        self._note_failures(state, output.failures)
        finished = [*answered, *singly(output.failures)]
        is_exhausted = self._scheduler.answered(output.worker, finished, output.seconds)
        self._progress.received(state.meter, output, self._scheduler.tokens_left(state.number))
        if pending:
            self._score(state, pending, pending.answer(answered))
            if is_exhausted and not self._extend(state, pending):
                self._serve_dialogues(state)

    def _extend(self, state: JobState, pending: PendingRequests) -> bool:
        """Returns whether a policy has given the job further requests."""
        if not self._steering or state.failures:
            return False
        self._unsaved.save()
        if requests := self._steering.release(state, pending, is_awaited=self._scheduler.has_queue):
            self._scheduler.extend(state.number, requests)
            state.meter.tokens_left = self._scheduler.tokens_left(state.number)
        return bool(requests)

    def _score(self, state: JobState, pending: PendingRequests, answered: Sequence[PlannedResult]) -> None:
        if answered:
            self._unsaved.save()  # The scorer reads them from the store.
        for planned in answered:
            self._run.recorder.score(state.results, planned, pending.scope)

    def worker_lost(self, event: messages.Lost) -> None:
        state = self._workers.job_of(event)
        damage = self._losses.engine_lost(state, event) if state else None
        self._workers.forget(event.worker, event.serial)
        if state and damage:
            self._suffer(state, damage)

    def _sample_of(self, state: JobState, number: int) -> int:
        if desk := self._dialogues.desk(state):
            return desk.place(number)
        assert state.pending
        return state.pending.index.doc_id(number)

    def _suffer(self, state: JobState, damage: Damage) -> None:
        if damage.fatal:
            self._progress.given_up(state.meter)
            self._jobs.report_given_up(state, damage.fatal, of_input=damage.of_input)
            self._recovery.resume_workers(state.number)
            self._workers.forbid_swaps_from(state.number)
            self.close(state)
        elif damage.failures:
            self._note_failures(state, damage.failures)
            self._progress.failed(state.meter, len(damage.failures), self._scheduler.tokens_left(state.number))
            if state.pending and self._scheduler.is_exhausted(state.number):
                self._serve_dialogues(state)

    def close(self, state: JobState) -> None:
        """Takes the job from its workers. `ActiveJobs.end_scored` ends it when its scoring is over."""
        self._unsaved.save()
        self._scheduler.close(state.number)
        state.enter(Stage.SCORING)
        state.pending = None
        self._dialogues.closed(state)
        state.meter.stop()
        state.meter.outcome.fallbacks = self._progress.fallbacks_of(state.label)
        has_failed = bool(state.failures or state.error)
        if state.failures:
            self._recovery.resume_workers(state.number)
        has_diverged = self._jobs.report_failures(state)
        if self._steering and has_failed:
            self._steering.failed(state, has_diverged=has_diverged)

    def _note_failures(self, state: JobState, failures: Mapping[int, str]) -> None:
        if not state.pending:
            self._dialogues.failed(state, failures)
            return
        for number, reason in failures.items():
            for planned in state.pending.waiting_for(number):
                state.failures.setdefault(planned, []).append(reason)
