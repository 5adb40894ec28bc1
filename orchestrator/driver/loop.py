"""Runs the driver's loop, which carries out the scheduler's actions and handles the events that come back."""

import functools
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Protocol

from evalsweep.orchestrator.cluster import Cluster
from evalsweep.orchestrator.driver.dialogues import Dialogues, Heard, Surroundings
from evalsweep.orchestrator.driver.display import Display
from evalsweep.orchestrator.driver.head_start import HeadStart
from evalsweep.orchestrator.driver.jobs import ActiveJobs, JobState, Stage
from evalsweep.orchestrator.driver.losses import Damage, Losses
from evalsweep.orchestrator.driver.progress import Progress
from evalsweep.orchestrator.driver.workers import WorkerStates
from evalsweep.orchestrator.outcome import Problems
from evalsweep.orchestrator.plan import training
from evalsweep.orchestrator.plan.jobs import Job, PlannedResult
from evalsweep.orchestrator.plan.pending import PendingRequests, indexes_of
from evalsweep.orchestrator.scheduler.queue import singly
from evalsweep.orchestrator.scheduler.recovery import Recovery
from evalsweep.orchestrator.scheduler.scheduler import Hash, Load, Open, Scheduler, Send
from evalsweep.orchestrator.scoring.recorder import Recorder, ScoringEnded
from evalsweep.orchestrator.signals import Signals
from evalsweep.orchestrator.store import responses
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.orchestrator.sweep.spec import Sweep
from evalsweep.orchestrator.task_process import TaskProcess
from evalsweep.orchestrator.text import duration
from evalsweep.orchestrator.trackers.publisher import Publisher
from evalsweep.orchestrator.watch.intake import Admitted, Rejected
from evalsweep.tasks.errors import InputError
from evalsweep.workers import messages
from evalsweep.workers.batches import Answers, size

if TYPE_CHECKING:
    from evalsweep.orchestrator.driver.steering import Steering

_TICK_SECONDS = 0.5
_SUSPENSION_SECONDS = 900
_SAVE_SECONDS = 0.2
_COMMIT_SECONDS, _LAST_COMMIT_SECONDS = 0.02, 2


@dataclass(frozen=True, slots=True)
class RunContext:
    """These are the parts of a run that the loop works with, and that outlive it."""

    run_id: int
    database: Database
    cluster: Cluster
    head_start: HeadStart
    process: TaskProcess
    recorder: Recorder
    publisher: Publisher
    progress: Progress
    display: Display
    problems: Problems
    signals: Signals
    events: SimpleQueue[Any]
    """Other threads speak to the loop only through this queue."""
    log: Path


class Supply(Protocol):
    """Brings further jobs while the loop runs, as a watch and a session do."""

    def is_over(self, worked: float) -> bool:
        """Tells whether all has been delivered. `worked` is when the driver last had anything to do."""


class _PoolStopped(InputError):
    """No more can be computed, but what has been answered is still scored."""


class Driver:
    def __init__(self, run: RunContext, sweep: Sweep, since: int, steering: "Steering | None" = None) -> None:
        """Only what run `since` or a later one has stored is reused. With `steering`, a policy says what to compute."""
        self.on_turn: Callable[[], None] = lambda: None
        """It is called on every turn of the loop, and may use the methods that are public."""
        self._steering = steering
        self._run = run
        self._sweep = sweep
        self._since = since
        self._progress = run.progress
        self._notice_once = functools.cache(run.display.notice)
        self._memory = Memory(run.database)
        self._scheduler = Scheduler()
        self._recovery = Recovery(self._scheduler)
        self.jobs = ActiveJobs(run.database, run.run_id, since, run.problems)
        self._workers = WorkerStates(
            run.cluster, self._scheduler, self.jobs, run.progress, run.head_start, swap=sweep.swap
        )
        self._losses = Losses(
            self._scheduler, self._recovery, self._workers, run.progress, run.display.notice, run.log, self._sample_of
        )
        parts = run.database, run.process, run.recorder, run.progress, run.problems, run.events.put
        self._dialogues = Dialogues(
            Surroundings(run.run_id, since, sweep.score_timeout, *parts), self._scheduler, self.jobs
        )
        self._held_loads: list[Load] = []
        """These wait for their job's first request, since the store may have all that its dialogues ask."""
        self._unsaved: list[tuple[responses.Scope, Answers]] = []
        self._saved_at = 0.0
        self._scored: deque[ScoringEnded] = deque()
        self._awaiting_reply: set[int] = set()
        self._indexes = indexes_of(run.database.folder)
        self._warm_scorer = functools.cache(run.recorder.warm)
        self._ticked_at = self._resumed_workers_at = self._had_worker_at = self._had_work_at = time.monotonic()

    def run(self, jobs: Sequence[Job], intake: Supply | None) -> bool:
        """Returns whether it came to its end, and was not interrupted. An intake brings further jobs."""
        run = self._run
        run.head_start.end()
        try:
            for job in jobs:
                self.admit(Admitted(job))
            while not run.signals.received:
                for job in self._steering.due() if self._steering else ():
                    self.admit(Admitted(job))
                self._carry_out_schedule()
                wants_more = (self._steering and not self._steering.rounds.is_over) or self._dialogues.are_unfinished
                if time.monotonic() - self._saved_at >= _SAVE_SECONDS:
                    self._save_responses()
                self._commit_scored(_COMMIT_SECONDS)
                self.on_turn()
                if self._scheduler.finished and not (intake or wants_more) and not self.jobs.at(Stage.ELSEWHERE):
                    self._workers.release_idle(0)  # Their GPUs need not wait for the last scores.
                if self.jobs.have_work or wants_more:
                    self._had_work_at = time.monotonic()
                elif not intake or (intake.is_over(self._had_work_at) and run.events.empty()):
                    return True
                self._handle_events(0 if self._scored else _TICK_SECONDS / 2)
                if time.monotonic() - self._ticked_at >= _TICK_SECONDS:
                    self._tick()
            self._handle_events(0)
            self._commit_scored(_LAST_COMMIT_SECONDS)
        except _PoolStopped as error:
            run.problems.add(error, of_input=False)
            self._dialogues.abandon_all()
            while self.jobs.are_being_scored and not run.signals.received:
                if isinstance(event := self._scored.popleft() if self._scored else run.events.get(), ScoringEnded):
                    run.recorder.commit(event)
        finally:
            try:
                self.save()
            finally:  # On a full disk.
                self.jobs.close()
                self._progress.lost(sum(size(batch.numbers) for _, batch in self._unsaved))
        return not run.signals.received

    def _carry_out_schedule(self) -> None:
        schedule_again = True
        while schedule_again and not self._run.signals.received:
            schedule_again = self._turn_dialogues()
            for action in self._scheduler.schedule():
                state = self.jobs[action.job]
                match action:
                    case Hash(worker=worker):
                        self._hash(state, worker)
                        schedule_again |= state.stage is not Stage.HASHING
                    case Open():
                        self._open(state)
                        schedule_again = True
                    case Load(worker=worker):
                        self._held_loads = [load for load in self._held_loads if load.worker != worker]
                        if self._may_need_no_engine(state):
                            self._held_loads.append(action)
                        else:
                            self._load(state, worker)
                    case Send(worker=worker, requests=requests) if desk := self._dialogues.desk(state):
                        self._add(messages.Add(worker, asked=desk.requests(requests)))
                    case Send(worker=worker, requests=requests):
                        assert state.pending
                        self._add(messages.Add(worker, state.pending.index.rows(requests)))
        while self._awaiting_reply:
            self._run.cluster.send(messages.Add(self._awaiting_reply.pop()))
        self._workers.count_waits()

    def _add(self, command: messages.Add) -> None:
        self._run.cluster.send(command)
        self._awaiting_reply.discard(command.worker)

    def _load(self, state: JobState, worker: int) -> None:
        if state.pending:
            self._warm_scorer()
        self._workers.load(worker, state.job, self._recovery.memory_plans[state.job.setup_key])
        self._awaiting_reply.discard(worker)

    def _may_need_no_engine(self, state: JobState) -> bool:
        """Weights that have never answered are sure to be needed, and so load while their dialogues begin."""
        if state.pending or not self._scheduler.is_exhausted(state.number):
            return False
        scope = responses.Scope(*state.job.response_keys, self._since)
        return state.is_partner or responses.has_any(self._run.database, scope)

    def _turn_dialogues(self) -> bool:
        """Closes the jobs that no dialogue needs, and queues those that one does. Returns whether it queued any."""
        held, self._held_loads = self._held_loads, []
        for load in (load for load in held if self._scheduler.job_of(load.worker) == load.job):
            if self._scheduler.is_exhausted(load.job):
                self._held_loads.append(load)
            else:
                self._load(self.jobs[load.job], load.worker)
        for state in self._dialogues.finished():
            self._close(state)
        due = next(self._dialogues.due(), None)
        if due and due.owner:
            due.owner.enter(Stage.WAITING)
            self._scheduler.add(due.owner.number, hashed=True)
        elif due:
            self._dialogues.visiting(state := self.jobs.admit(due.job, None))
            self._scheduler.add(state.number, hashed=True, first=due.is_pressing)
        return due is not None

    def _sample_of(self, state: JobState, number: int) -> int:
        if desk := self._dialogues.desk(state):
            return desk.place(number)
        assert state.pending
        return state.pending.index.doc_id(number)

    def _handle_events(self, patience: float) -> None:
        try:
            event = self._run.events.get(timeout=patience)
        except Empty:
            return
        self._handle(event)
        for _ in range(self._run.events.qsize()):
            self._handle(self._run.events.get())

    def _handle(self, event: object) -> None:
        match event:
            case ScoringEnded():
                self._scored.append(event)
            case Heard():
                for command in self._dialogues.hear(event):
                    self._add(command)
            case Admitted():
                self.admit(event)
            case Rejected(error):
                self._run.problems.add(error)
            case messages.PoolFailed(error, refused):
                raise error if refused else _PoolStopped(error.cause, error.remedy)
            case messages.Arranged(workers, nodes):
                self._scheduler.grow(workers)
                self._scheduler.nodes = nodes
            case messages.Notice(text):
                self._notice_once(text)
            case messages.Started():
                self._workers.started(event)
            case messages.Unplaced(worker):
                self._scheduler.departed(worker)
                self._workers.forget(worker)
                self._notice_once(f"worker {worker} is waiting for Ray to have room for it (see `ray status`).")
            # A job whose worker lost its node may be hashed twice, and the second report may come at any time.
            case messages.FileHashed(number, name, digest) if name not in self.jobs[number].job.digests:
                hashing = self.jobs[number]
                hashing.job.digests[name] = digest
                hashing.silent_seconds = 0
                self._memory.remember_digests({hashing.job.layout.files[name]: digest})
            case messages.Hashed(number) if self.jobs[number].stage is Stage.HASHING:
                self._hashed(event)
            case messages.Loaded() if state := self._workers.job_of(event):
                self._loaded(state, event)
            case messages.Output() if state := self._workers.job_of(event):
                self._receive(state, event)
            case messages.Lost():
                state = self._workers.job_of(event)
                damage = self._losses.engine_lost(state, event) if state else None
                self._workers.forget(event.worker, event.serial)
                if state and damage:
                    self._suffer(state, damage)

    def _commit_scored(self, seconds: float) -> None:
        """Commits results for about this long. However many there are, the workers' supply comes first."""
        deadline = time.monotonic() + seconds
        while self._scored and time.monotonic() < deadline:
            self._run.recorder.commit(self._scored.popleft())

    def _tick(self) -> None:
        """Does what is due by the clock, rather than upon an event."""
        self._ticked_at = now = time.monotonic()
        self.save()
        for state in self.jobs.take_freed():
            self._scheduler.add(state.number, hashed=True, first=True)
        self._workers.release_idle(self._sweep.idle_release)
        self._run.cluster.demand(self._scheduler.unserved)
        self._time_hashing()
        self._dialogues.tick(_TICK_SECONDS)
        if not self._scheduler.available or now - self._resumed_workers_at > _SUSPENSION_SECONDS:
            self._recovery.resume_all_workers()
            self._resumed_workers_at = now
        if self._scheduler.available or self._scheduler.finished or self._sweep.watch:
            self._had_worker_at = now
        elif now - self._had_worker_at > self._sweep.load_timeout:
            raise _PoolStopped(
                f"Ray has had no room for a worker for {duration(self._sweep.load_timeout)}.",
                "See `ray status`, then run again to resume. --load-timeout sets how long to wait.",
            )

    def save(self) -> None:
        """Stores what has come in, ends the jobs that are done, and shows the progress."""
        self._save_responses()
        self.jobs.end_scored()
        self._run.publisher.publish(self._run.recorder.take_fresh())
        self._progress.show(self.jobs.all, self._workers.rows(), self._workers.held_seconds)

    def _save_responses(self) -> None:
        if self._unsaved:
            responses.journal(self._run.database, self._run.run_id, self._unsaved)
            self._unsaved, self._saved_at = [], time.monotonic()

    # The methods from here on take a job through its stages, in their order.

    def admit(self, admitted: Admitted) -> JobState:
        job = admitted.job
        state = self.jobs.admit(job, admitted.replaces)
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
        for other in self.jobs.at(Stage.WAITING) if admitted.is_new else ():
            if other.is_partner or other.was_opened:
                self._scheduler.promote(other.number)
        return state

    def judge_after(self, checkpoints: int) -> None:
        """Has a judge go ahead of the other jobs when this many checkpoints wait for it."""
        self._dialogues.most_waiting = checkpoints

    def give_up(self, state: JobState, error: InputError) -> None:
        """Ends a job that is still waiting for its turn."""
        self._suffer(state, Damage(fatal=error))

    def _hash(self, state: JobState, worker: int) -> None:
        job = state.job
        # The files may be known by now: from another run, or as another adapter's base.
        job.digests |= self._memory.known_digests(job.hash_command(state.number, worker).files)
        is_remote = job.layout.in_bucket or any(file.repo for file in job.layout.weights.values())
        # Weights are fetched only for requests that are still to be computed.
        if job.hashed and not (is_remote and PendingRequests(self._run.database, job, self._since).find(self._indexes)):
            self._hashed(messages.Hashed(state.number, 0))
        else:
            state.enter(Stage.HASHING)
            state.silent_seconds = 0
            if not self._run.head_start.hands_over_hashing(job, state.number, worker):
                self._run.cluster.send(job.hash_command(state.number, worker))

    def _time_hashing(self) -> None:
        """Counts in the loop's own ticks, so that a suspended Slurm job is not taken for a mount that hangs."""
        if self._sweep.ray and not self._workers.any_has_started:
            return
        for state in self.jobs.at(Stage.HASHING):
            state.silent_seconds += _TICK_SECONDS
            if state.silent_seconds > self._sweep.load_timeout:
                cause = "no file of it could be read within the --load-timeout."
                self._hashed(messages.Hashed(state.number, 0, InputError(cause, "Check its mount, or raise that.")))

    def _hashed(self, event: messages.Hashed) -> None:
        state = self.jobs[event.job]
        state.enter(Stage.WAITING)
        self._progress.hashed(state.meter, event.seconds)
        if event.fault:
            self._suffer(state, self._losses.not_hashed(state, event.fault, event.node))
        elif rewritten := state.job.rewritten:
            cause = f"its {rewritten[0]} was written again, in place, after it was submitted."
            self.give_up(state, InputError(cause, "Save each checkpoint in a folder of its own."))
        else:
            self._scheduler.hashed(state.number)

    def _open(self, state: JobState) -> None:
        """Queues the job's requests, unless a copy of its checkpoint is being computed, by this run or another."""
        computing = self.jobs.at(Stage.LOADING, Stage.RUNNING)
        if copy := next((other for other in computing if other.job.response_keys == state.job.response_keys), None):
            self._scheduler.postpone(state.number, until=copy.number)
        # A judge takes no lease: two runs that judge each other's checkpoints would wait for ever.
        elif state.is_partner or state.was_opened:
            self._serve_dialogues(state)
        elif holder := self.jobs.take_lease(state):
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
        self._save_responses()
        if not self._dialogues.serve(state):
            self._close(state)
            return
        state.pending = None
        if state.stage is Stage.WAITING:
            state.enter(Stage.LOADING)

    def _loaded(self, state: JobState, event: messages.Loaded) -> None:
        state.enter(Stage.RUNNING)
        state.faults.load_attempts = 0
        can_swap = self._sweep.swap and state.job.swap_key is not None
        self._scheduler.loaded(event.worker, event.capacity, event.seconds, swapped=event.swapped, can_swap=can_swap)
        self._workers.loaded(event)
        if self._steering:
            self._steering.loaded(event, can_swap=can_swap)
        self._progress.loaded(state, event, self._workers[event.worker].node)

    def _receive(self, state: JobState, output: messages.Output) -> None:
        pending = state.pending
        self._awaiting_reply.add(output.worker)
        if answered := output.answered:
            state.has_answers = True
            self._recovery.progressed(state.faults, output.worker)
        if pending:
            self._unsaved += [(pending.scope, batch) for batch in output.answers]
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
        self._save_responses()
        if requests := self._steering.release(state, pending, is_awaited=self._scheduler.has_queue):
            self._scheduler.extend(state.number, requests)
            state.meter.tokens_left = self._scheduler.tokens_left(state.number)
        return bool(requests)

    def _score(self, state: JobState, pending: PendingRequests, answered: Sequence[PlannedResult]) -> None:
        if answered:
            self._save_responses()  # The scorer reads them from the store.
        for planned in answered:
            self._run.recorder.score(state.results, planned, pending.scope)

    def _suffer(self, state: JobState, damage: Damage) -> None:
        if damage.fatal:
            self._progress.given_up(state.meter)
            self.jobs.report_given_up(state, damage.fatal, of_input=damage.of_input)
            self._recovery.resume_workers(state.number)
            self._workers.forbid_swaps_from(state.number)
            self._close(state)
        elif damage.failures:
            self._note_failures(state, damage.failures)
            self._progress.failed(state.meter, len(damage.failures), self._scheduler.tokens_left(state.number))
            if state.pending and self._scheduler.is_exhausted(state.number):
                self._serve_dialogues(state)

    def _close(self, state: JobState) -> None:
        """Takes the job from its workers. `ActiveJobs.end_scored` ends it when its scoring is over."""
        self._save_responses()
        self._scheduler.close(state.number)
        state.enter(Stage.SCORING)
        state.pending = None
        self._dialogues.closed(state)
        state.meter.stop()
        state.meter.outcome.fallbacks = self._progress.fallbacks_of(state.label)
        has_failed = bool(state.failures or state.error)
        if state.failures:
            self._recovery.resume_workers(state.number)
        has_diverged = self.jobs.report_failures(state)
        if self._steering and has_failed:
            self._steering.failed(state, has_diverged=has_diverged)

    def _note_failures(self, state: JobState, failures: Mapping[int, str]) -> None:
        if not state.pending:
            self._dialogues.failed(state, failures)
            return
        for number, reason in failures.items():
            for planned in state.pending.waiting_for(number):
                state.failures.setdefault(planned, []).append(reason)
