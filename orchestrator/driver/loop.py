"""Runs the driver's loop, which carries out the scheduler's actions and handles the events that come back."""

import functools
import time
from collections import deque
from collections.abc import Callable, Sequence
from queue import Empty
from typing import TYPE_CHECKING, Protocol

from evalsweep.orchestrator.driver.context import RunContext
from evalsweep.orchestrator.driver.dialogues import Dialogues, Heard, Surroundings
from evalsweep.orchestrator.driver.jobs import ActiveJobs, JobState, Stage
from evalsweep.orchestrator.driver.stages import DriverState, Stages
from evalsweep.orchestrator.driver.unsaved import UnsavedResponses
from evalsweep.orchestrator.driver.workers import WorkerStates
from evalsweep.orchestrator.plan.jobs import Job
from evalsweep.orchestrator.scheduler.recovery import Recovery
from evalsweep.orchestrator.scheduler.scheduler import Hash, Load, Open, Scheduler, Send
from evalsweep.orchestrator.scoring.recorder import ScoringEnded
from evalsweep.orchestrator.store import responses
from evalsweep.orchestrator.sweep.spec import Sweep
from evalsweep.orchestrator.text import duration
from evalsweep.orchestrator.watch.intake import Admitted, Rejected
from evalsweep.tasks.errors import InputError
from evalsweep.workers import messages

if TYPE_CHECKING:
    from evalsweep.orchestrator.driver.steering import Steering

_TICK_SECONDS = 0.5
_SUSPENSION_SECONDS = 900
_COMMIT_SECONDS, _LAST_COMMIT_SECONDS = 0.02, 2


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
        self._scheduler = Scheduler()
        self._recovery = Recovery(self._scheduler)
        self.jobs = ActiveJobs(run.database, run.run_id, since, run.problems)
        self._workers = WorkerStates(
            run.cluster, self._scheduler, self.jobs, run.progress, run.head_start, swap=sweep.swap
        )
        parts = run.database, run.process, run.recorder, run.progress, run.problems, run.events.put
        self._dialogues = Dialogues(
            Surroundings(run.run_id, since, sweep.score_timeout, *parts), self._scheduler, self.jobs
        )
        self._unsaved = UnsavedResponses(run.database, run.run_id)
        shared = DriverState(self.jobs, self._workers, self._scheduler, self._recovery, self._dialogues, self._unsaved)
        self.stages = Stages(run, sweep, since, steering, shared)
        self._held_loads: list[Load] = []
        """These wait for their job's first request, since the store may have all that its dialogues ask."""
        self._scored: deque[ScoringEnded] = deque()
        self._awaiting_reply: set[int] = set()
        self._warm_scorer = functools.cache(run.recorder.warm)
        self._ticked_at = self._resumed_workers_at = self._had_worker_at = self._had_work_at = time.monotonic()

    def run(self, jobs: Sequence[Job], intake: Supply | None) -> bool:
        """Returns whether it came to its end, and was not interrupted. An intake brings further jobs."""
        run = self._run
        run.head_start.end()
        try:
            for job in jobs:
                self.stages.admit(Admitted(job))
            while not run.signals.received:
                for job in self._steering.due() if self._steering else ():
                    self.stages.admit(Admitted(job))
                self._carry_out_schedule()
                wants_more = (self._steering and not self._steering.rounds.is_over) or self._dialogues.are_unfinished
                self._unsaved.save_if_due()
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
                self._progress.lost(self._unsaved.count)
        return not run.signals.received

    def judge_after(self, checkpoints: int) -> None:
        """Has a judge go ahead of the other jobs when this many checkpoints wait for it."""
        self._dialogues.most_waiting = checkpoints

    def _carry_out_schedule(self) -> None:
        schedule_again = True
        while schedule_again and not self._run.signals.received:
            schedule_again = self._turn_dialogues()
            for action in self._scheduler.schedule():
                state = self.jobs[action.job]
                match action:
                    case Hash(worker=worker):
                        self.stages.hash(state, worker)
                        schedule_again |= state.stage is not Stage.HASHING
                    case Open():
                        self.stages.open(state)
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
            self.stages.close(state)
        due = next(self._dialogues.due(), None)
        if due and due.owner:
            due.owner.enter(Stage.WAITING)
            self._scheduler.add(due.owner.number, hashed=True)
        elif due:
            self._dialogues.visiting(state := self.jobs.admit(due.job, None))
            self._scheduler.add(state.number, hashed=True, first=due.is_pressing)
        return due is not None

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
                self.stages.admit(event)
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
                self.stages.file_hashed(self.jobs[number], name, digest)
            case messages.Hashed(number) if self.jobs[number].stage is Stage.HASHING:
                self.stages.hashed(event)
            case messages.Loaded() if state := self._workers.job_of(event):
                self.stages.loaded(state, event)
            case messages.Output() if state := self._workers.job_of(event):
                self._awaiting_reply.add(event.worker)
                self.stages.receive(state, event)
            case messages.Lost():
                self.stages.worker_lost(event)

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
        self.stages.time_hashing(_TICK_SECONDS)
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
        self._unsaved.save()
        self.jobs.end_scored()
        self._run.publisher.publish(self._run.recorder.take_fresh())
        self._progress.show(self.jobs.all, self._workers.rows(), self._workers.held_seconds)
