"""Carries out dialogues within the driver's loop: runs their passes, and has engines answer what those ask.

A dialogue runs in *passes*. Each has one job's engine at hand: first its checkpoint's, then the baseline's and the
judge's, and again whichever it still lacks. Between passes it has no process, so that a judge is loaded once for many
checkpoints, on one GPU too, and memory does not grow with their number.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from evalsweep.orchestrator.driver.desks import Desk
from evalsweep.orchestrator.driver.jobs import ActiveJobs, JobState, Stage
from evalsweep.orchestrator.driver.progress import Progress
from evalsweep.orchestrator.forks import Note
from evalsweep.orchestrator.outcome import Problems
from evalsweep.orchestrator.plan.dialogues import remember_judged
from evalsweep.orchestrator.plan.jobs import DialoguePlan, Job, PlannedResult
from evalsweep.orchestrator.scheduler.queue import singly
from evalsweep.orchestrator.scheduler.scheduler import Scheduler
from evalsweep.orchestrator.scoring.asking import Ask, Standing
from evalsweep.orchestrator.scoring.playing import Pass, PassEnded
from evalsweep.orchestrator.scoring.recorder import Recorder, ScoringEnded, blank_record
from evalsweep.orchestrator.store import replies
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.orchestrator.store.responses import Scope
from evalsweep.orchestrator.task_process import Line, TaskProcess
from evalsweep.orchestrator.text import duration
from evalsweep.tasks.dialogues.protocol import Role, Thread
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Failure, Response
from evalsweep.workers import batches, messages

_PASSES_AT_ONCE = 4
"""One engine serves at most this many passes, each of which is a process."""
_MOST_WAITING = 32
"""When this many checkpoints wait for a judge, it goes ahead of the rest, so that a long sweep shows scores early."""


@dataclass(slots=True, eq=False)
class Dialogue:
    """This is one task on one checkpoint."""

    owner: JobState
    planned: PlannedResult
    plan: DialoguePlan
    role: Role = "model"
    """Its present or next pass has this role's engine at hand."""
    expected: frozenset[str] = frozenset()
    computed: int = 0
    line: Line | None = None
    awaiting: int = 0
    """Its pass waits for this many responses."""
    silent_seconds: float = 0
    workers: dict[Thread, int] = field(default_factory=dict)
    """It has the worker that answered each thread last, and so has its prefix."""

    def job(self, role: Role) -> Job:
        return self.owner.job if role == "model" else self.plan.partners[role]


@dataclass(frozen=True, slots=True)
class Heard:
    """A pass has sent this: a `Note` with what it asks, how it ended, or an exception."""

    dialogue: Dialogue
    line: int
    message: Any


@dataclass(slots=True)
class _Serving:
    """A job is open for dialogues."""

    state: JobState
    desk: Desk[Dialogue] = field(default_factory=Desk)
    running: list[Dialogue] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Surroundings:
    """These are the parts of a run that its dialogues work with."""

    run_id: int
    since: int
    timeout: float
    database: Database
    process: TaskProcess
    recorder: Recorder
    progress: Progress
    problems: Problems
    deliver: Callable[[Heard], None]


class Due(NamedTuple):
    """Dialogues wait for this job's engine."""

    job: Job
    owner: JobState | None = None
    """It is set if the job is a checkpoint of the sweep that has had its turn, and not a judge or a baseline."""
    is_pressing: bool = False


class Dialogues:
    def __init__(self, run: Surroundings, scheduler: Scheduler, jobs: ActiveJobs) -> None:
        self._run = run
        self._scheduler = scheduler
        self._jobs = jobs
        self._waiting: dict[Job, deque[Dialogue]] = defaultdict(deque)
        """It has the dialogues whose next pass needs each job's engine."""
        self._serving: dict[Job, _Serving] = {}
        self._visits: dict[Job, JobState] = {}
        self._given_up: dict[Job, JobState] = {}
        self.most_waiting = _MOST_WAITING

    @property
    def are_unfinished(self) -> bool:
        return any(self._waiting.values()) or bool(self._serving)

    def desk(self, state: JobState) -> Desk[Dialogue] | None:
        serving = self._serving.get(state.job)
        return serving.desk if serving and serving.state is state else None

    def admit(self, state: JobState, planned: PlannedResult) -> None:
        assert planned.dialogue
        state.results.scoring += 1
        dialogue = Dialogue(state, planned, planned.dialogue)
        # A checkpoint that is gone has no engine, so the judge's pass is its first.
        self._await(dialogue, "judge" if planned.dialogue.recorded else "model")

    def serve(self, state: JobState) -> bool:
        """Opens the job for the dialogues that wait for its engine. Returns False if none does."""
        if not self._waiting.get(state.job):
            return False
        self._serving[state.job] = serving = _Serving(state)
        self._scheduler.feed(state.number, serving.desk.costs)
        self._begin_passes(serving)
        return True

    def due(self) -> Iterator[Due]:
        """Begins the passes that there is room for, and yields the jobs that are to get an engine."""
        for job, waiting in list(self._waiting.items()):
            if not waiting:
                del self._waiting[job]
            elif serving := self._serving.get(job):
                self._begin_passes(serving)
            elif waiting[0].role == "model":
                if waiting[0].owner.stage is Stage.SCORING:
                    yield Due(job, waiting[0].owner)
            elif job not in self._visits or self._visits[job].stage in (Stage.SCORING, Stage.DONE):
                is_pressing = len({dialogue.owner for dialogue in waiting}) >= self.most_waiting
                if is_pressing or not self._scheduler.has_queue:
                    yield Due(job, is_pressing=is_pressing)

    def visiting(self, state: JobState) -> None:
        state.is_partner = True
        self._visits[state.job] = state

    def finished(self) -> list[JobState]:
        """Returns the jobs to close. A judge stays loaded for the dialogues to come, unless a job needs its place."""
        idle = [
            serving.state
            for job, serving in self._serving.items()
            if not (serving.running or self._waiting.get(job)) and self._scheduler.is_exhausted(serving.state.number)
        ]
        to_come = {job for dialogue in self._unended() for job in dialogue.plan.partners.values()} if idle else set()
        return [state for state in idle if state.job not in to_come or self._scheduler.has_queue]

    def closed(self, state: JobState) -> None:
        """If the job was given up, so is every dialogue that needs it. Its own error tells why."""
        serving = self._serving.pop(state.job) if self.desk(state) else None
        if state.is_given_up:
            self._given_up[state.job] = state
            for dialogue in (*(serving.running if serving else ()), *self._waiting.pop(state.job, ())):
                self._abandon_for(dialogue, state)

    def retry_partners(self) -> None:
        """Gives a judge or a baseline that was given up another chance, since its fault may have passed."""
        self._given_up = {job: state for job, state in self._given_up.items() if not state.is_partner}

    def _abandon_for(self, dialogue: Dialogue, given_up: JobState) -> None:
        if dialogue.owner is not given_up:
            dialogue.owner.results.errors += given_up.results.errors
        self._abandon(dialogue)

    def abandon_all(self) -> None:
        for dialogue in list(self._unended()):
            self._abandon(dialogue)
        self._waiting.clear()
        self._serving.clear()

    def hear(self, heard: Heard) -> list[messages.Add]:
        """Returns the requests that go straight to the workers that have their conversations."""
        dialogue = heard.dialogue
        if not dialogue.line or dialogue.line.number != heard.line:
            return []
        serving, dialogue.silent_seconds = self._serving[dialogue.job(dialogue.role)], 0
        if isinstance(heard.message, Note):
            return self._take(serving, dialogue, heard.message.content)
        self._end_pass(dialogue)
        if isinstance(heard.message, PassEnded):
            self._settle(dialogue, heard.message)
        else:
            self._commit(dialogue, heard.message)
        return []

    def answered(self, state: JobState, output: messages.Output) -> None:
        """Stores the responses, and only then passes them on, so that no later turn is ever built on a lost one."""
        found = [response for batch in output.answers for response in batches.responses(batches.unpack(batch.arrow))]
        replies.add(self._run.database, self._run.run_id, self._scope(state.job), found)
        self._tell(state, found, output.worker)

    def failed(self, state: JobState, reasons: Mapping[int, str]) -> None:
        desk = self._serving[state.job].desk
        self._tell(state, [Failure(desk.key(number), reason) for number, reason in reasons.items()], None)

    def tick(self, seconds: float) -> None:
        """Kills a pass that neither ends nor asks. The time that it waits for an engine does not count."""
        for dialogue in [dialogue for serving in self._serving.values() for dialogue in serving.running]:
            dialogue.silent_seconds = 0 if dialogue.awaiting else dialogue.silent_seconds + seconds
            if dialogue.silent_seconds > self._run.timeout:
                self._end_pass(dialogue)
                remedy = "Its responses are kept. Mend its code or raise --score-timeout, and run again."
                self._commit(dialogue, InputError(f"it asked nothing for {duration(self._run.timeout)}", remedy))

    def _unended(self) -> Iterator[Dialogue]:
        yield from (dialogue for waiting in self._waiting.values() for dialogue in waiting)
        yield from (dialogue for serving in self._serving.values() for dialogue in serving.running)

    def _scope(self, job: Job) -> Scope:
        return Scope(*job.response_keys, self._run.since)

    def _await(self, dialogue: Dialogue, role: Role) -> None:
        dialogue.role = role
        if given_up := self._given_up.get(dialogue.job(role)):
            self._abandon_for(dialogue, given_up)
        else:
            self._waiting[dialogue.job(role)].append(dialogue)

    def _begin_passes(self, serving: _Serving) -> None:
        waiting = self._waiting[serving.state.job]
        while waiting and len(serving.running) < _PASSES_AT_ONCE:
            serving.running.append(dialogue := waiting.popleft())
            plan, planned = dialogue.plan, dialogue.planned
            call = Pass(
                self._run.database.folder,
                plan.task,
                plan.prepared,
                plan.options,
                plan.data_dir,
                {role: (speaker, self._scope(dialogue.job(role))) for role, speaker in plan.speakers.items()},
                dialogue.role,
                dialogue.expected,
                plan.recorded,
                blank_record(dialogue.owner.job, planned),
            )
            dialogue.line = self._run.process.open(call, functools.partial(self._deliver, dialogue))

    def _deliver(self, dialogue: Dialogue, line: int, message: Any) -> None:
        self._run.deliver(Heard(dialogue, line, message))

    def _end_pass(self, dialogue: Dialogue) -> None:
        if dialogue.line:
            dialogue.line.close()
        if (serving := self._serving.get(dialogue.job(dialogue.role))) and dialogue in serving.running:
            serving.running.remove(dialogue)
        dialogue.line, dialogue.awaiting, dialogue.silent_seconds = None, 0, 0
        dialogue.workers.clear()

    def _take(self, serving: _Serving, dialogue: Dialogue, asks: list[Ask]) -> list[messages.Add]:
        assert dialogue.line
        state, stored = serving.state, []
        by_worker: dict[int | None, list[int]] = defaultdict(list)
        for ask in asks:
            # It may have been answered for another dialogue since this one looked.
            if response := replies.find(self._run.database, self._scope(state.job), ask.key):
                stored.append(response)
                continue
            dialogue.awaiting += 1
            if (number := serving.desk.take(dialogue, ask)) is not None:
                by_worker[dialogue.workers.get(ask.thread)].append(number)
                is_foreseen = dialogue.computed < dialogue.planned.requests
                self._run.progress.asked(state.meter, dialogue.owner.meter, is_foreseen=is_foreseen)
                dialogue.computed += 1
        if stored:
            dialogue.line.send(stored)
        direct = []
        for worker, numbers in by_worker.items():
            if worker is not None and self._scheduler.hand(worker, state.number, singly(numbers)):
                direct.append(messages.Add(worker, asked=serving.desk.requests(singly(numbers))))
            else:
                self._scheduler.extend(state.number, singly(numbers))
        state.meter.tokens_left = self._scheduler.tokens_left(state.number)
        return direct

    def _tell(self, state: JobState, outcomes: list[Response] | list[Failure], worker: int | None) -> None:
        serving = self._serving[state.job]
        told: dict[Dialogue, list[Response | Failure]] = defaultdict(list)
        for outcome in outcomes:
            for dialogue, thread in serving.desk.close(outcome.key):
                if dialogue in serving.running:
                    told[dialogue].append(outcome)
                    dialogue.workers |= {} if worker is None else {thread: worker}
        for dialogue, of_dialogue in told.items():
            assert dialogue.line
            dialogue.awaiting = max(0, dialogue.awaiting - len(of_dialogue))
            dialogue.line.send(of_dialogue)

    def _settle(self, dialogue: Dialogue, ended: PassEnded) -> None:
        standing, counts = ended.standing, (dialogue.owner.meter, dialogue.planned.requests, dialogue.computed)
        if standing.has_failed:
            self._report(dialogue, standing)
            asked = standing.asked + len(standing.unanswered)
            self._run.progress.settled(*counts, asked, is_whole=False)
            dialogue.owner.results.scoring -= 1
        elif ended.result:
            self._run.progress.settled(*counts, standing.asked, is_whole=True)
            self._commit(dialogue, ended.result)
            replies.drop(self._run.database, self._scope(dialogue.owner.job), ended.sealed_keys)
        else:
            role: Role = next(role for role in ("model", "baseline", "judge") if role in standing.awaited)
            dialogue.expected = frozenset(standing.awaited[role])
            self._await(dialogue, role)

    def _report(self, dialogue: Dialogue, standing: Standing) -> None:
        run, owner, planned = self._run, dialogue.owner, dialogue.planned
        errors = []
        if standing.needs_judge:
            remember_judged(Memory(run.database), dialogue.plan.prepared)
            errors.append(
                InputError("some of its samples ask a judge", "Its responses are kept. Run again, with --judge.")
            )
        if standing.errors:
            first, *others = standing.errors
            more = f", and {len(others):,} more sample(s) failed" if others else ""
            remedy = first.remedy or f"Its responses are kept. The log {run.process.log} has the full trace."
            errors.append(InputError(first.cause.rstrip(".") + more, remedy))
        if standing.unreadable:
            if "judge" in dialogue.plan.partners:
                replies.drop(run.database, self._scope(dialogue.job("judge")), standing.rejected)
            run.progress.rejected(owner.meter, min(len(standing.unreadable), dialogue.computed))
            errors.append(
                InputError(
                    f"{len(standing.unreadable):,} verdict(s) could not be read, such as '{standing.unreadable[0]}'",
                    "Run again to ask only for those. If the judge repeats itself, take another, or sample it with "
                    "--judge-gen temperature=0.7. The answers are kept.",
                )
            )
        for error in errors:
            cause = f"{planned.task.name} has no score for {owner.label}: {error.cause}."
            owner.results.report(InputError(cause, error.remedy), run.problems)
        if standing.unanswered:
            owner.failures[planned] = standing.unanswered
            self._jobs.report_failures(owner)

    def _commit(self, dialogue: Dialogue, outcome: Any) -> None:
        future: Future[Any] = Future()
        (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)
        self._run.recorder.commit(ScoringEnded(dialogue.owner.results, dialogue.planned, future))

    def _abandon(self, dialogue: Dialogue) -> None:
        self._end_pass(dialogue)
        dialogue.owner.results.scoring -= 1
