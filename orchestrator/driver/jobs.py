"""Owns the state of a run's jobs, from their admission to their end.

    WAITING ──► LOADING ──► RUNNING ──► SCORING ──► DONE or FAILED
      ▲ │
      │ ▼
    HASHING or ELSEWHERE

A job with nothing to compute, or one that is given up, goes straight to SCORING. It waits there for its judge, and
goes back to WAITING if a dialogue turns out to need its engine again.
"""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from enum import StrEnum, auto

from evalsweep.orchestrator.driver.meter import Meter
from evalsweep.orchestrator.outcome import Problems
from evalsweep.orchestrator.plan import training
from evalsweep.orchestrator.plan.jobs import Job, PlannedResult, about
from evalsweep.orchestrator.plan.pending import PendingRequests
from evalsweep.orchestrator.scheduler.recovery import JobFaults
from evalsweep.orchestrator.scoring.recorder import JobResults
from evalsweep.orchestrator.store import leases, queries, records, responses, sightings
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.orchestrator.text import listed
from evalsweep.orchestrator.watch import staging
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import NOT_A_NUMBER


class Stage(StrEnum):
    WAITING = auto()
    """It waits for a worker."""
    HASHING = auto()
    """Its weights are being hashed, on the node that will load them."""
    ELSEWHERE = auto()
    """Another run that shares the store has the lease on its weights."""
    LOADING = auto()
    """Its pending requests are queued, and no engine has loaded it yet."""
    RUNNING = auto()
    SCORING = auto()
    """It needs no more of any worker. It keeps its lease, or another run would score its tasks a second time."""
    DONE = auto()
    FAILED = auto()


_NEXT_STAGES = {
    Stage.WAITING: {Stage.HASHING, Stage.ELSEWHERE, Stage.LOADING, Stage.SCORING},
    Stage.HASHING: {Stage.WAITING},
    Stage.ELSEWHERE: {Stage.WAITING},
    Stage.LOADING: {Stage.RUNNING, Stage.SCORING},
    Stage.RUNNING: {Stage.SCORING},
    Stage.SCORING: {Stage.WAITING, Stage.DONE, Stage.FAILED},
}


@dataclass(slots=True, eq=False)
class JobState:
    """This is all that changes about a job during a run. The scheduler holds only its place and its queue."""

    number: int
    """The scheduler and the workers know the job by this number."""
    job: Job
    meter: Meter
    faults: JobFaults
    results: JobResults
    stage: Stage = Stage.WAITING
    pending: PendingRequests | None = None
    """It is set while the job is loading or running."""
    has_lease: bool = False
    silent_seconds: float = 0
    """While the job is hashing, this is the time since one of its files was finished."""
    failures: dict[PlannedResult, list[str]] = field(default_factory=dict)
    """It has the reason of each failed request, by the task that lacks its response."""
    error: InputError | None = None
    """It says why the job was given up."""
    is_visit: bool = False
    """A policy has it compute only part of its requests, so it owes no results."""
    is_repeat: bool = False
    """Its checkpoint has had an earlier visit in this run."""
    has_answers: bool = False
    is_partner: bool = False
    """It is a judge or a baseline, which only serves other jobs' dialogues."""
    was_opened: bool = False
    is_given_up: bool = False
    has_diverged: bool = False

    def enter(self, stage: Stage) -> None:
        assert stage is self.stage or stage in _NEXT_STAGES[self.stage], f"a job that is {self.stage} cannot be {stage}"
        self.stage = stage

    @property
    def label(self) -> str:
        return self.job.checkpoint.label

    @property
    def has_ended(self) -> bool:
        return self.stage in (Stage.DONE, Stage.FAILED)

    @property
    def is_replaced(self) -> bool:
        """A job is replaced when its checkpoint is written again during a watch."""
        return self.results.successor is not None

    @property
    def owes_results(self) -> bool:
        return not self.is_replaced and not (self.has_ended and self.results.are_complete)


class ActiveJobs:
    """Admits jobs and ends them, together with what they hold in the store: a lease, and perhaps a staged copy."""

    def __init__(self, database: Database, run_id: int, since: int, problems: Problems) -> None:
        self._since = since
        self._database = database
        self._run_id = run_id
        self._problems = problems
        self._unended: dict[int, JobState] = {}
        self._by_checkpoint: dict[tuple[str, str], list[JobState]] = defaultdict(list)
        self._packer = ThreadPoolExecutor(1)
        self.all: list[JobState] = []

    def __getitem__(self, number: int) -> JobState:
        return self.all[number]

    def at(self, *stages: Stage) -> list[JobState]:
        return [state for state in self._unended.values() if state.stage in stages]

    @property
    def have_work(self) -> bool:
        return any(state.stage is not Stage.SCORING or state.results.scoring for state in self._unended.values())

    @property
    def are_being_scored(self) -> bool:
        return any(state.results.scoring for state in self._unended.values())

    def result_ids(self) -> list[int]:
        return [result for state in self.all for result in state.results.current_ids()]

    def admit(self, job: Job, replaces: Job | None) -> JobState:
        """Adds a job. It `replaces` the job of the files that its checkpoint had before, if there was one."""
        number = len(self.all)
        state = JobState(number, job, Meter(job.requests, job.tokens), JobFaults(number), JobResults(job))
        if replaces:
            earlier = next(other for other in self.all if other.job is replaces)
            earlier.results.successor = state.results
            if earlier.error:
                self._problems.withdraw(earlier.error)
        self.all.append(state)
        self._unended[number] = state
        self._by_checkpoint[job.checkpoint.model, job.checkpoint.name].append(state)
        return state

    def take_lease(self, state: JobState) -> str | None:
        """If another run has the job's lease, returns who that is. `take_freed` then tells when to try again."""
        holder = leases.take(self._database, self._run_id, state.job.response_keys)
        if holder:
            state.enter(Stage.ELSEWHERE)
        else:
            state.has_lease = True
        return holder

    def take_freed(self) -> list[JobState]:
        """Returns the jobs whose lease another run has let go. They wait for a worker again."""
        elsewhere = self.at(Stage.ELSEWHERE)
        held = leases.held_by_others(self._database, self._run_id) if elsewhere else set()
        freed = [state for state in elsewhere if state.job.response_keys not in held]
        for state in freed:
            state.enter(Stage.WAITING)
        return freed

    def report_given_up(self, state: JobState, error: InputError, *, of_input: bool) -> None:
        state.is_given_up = True
        state.results.errors.append(named := about(state.job.checkpoint, error))
        if not state.is_replaced:
            state.error = named
            self._problems.add(state.error, of_input=of_input)

    def report_failures(self, state: JobState) -> bool:
        """Tells of each task that lacks responses. Returns whether one has diverged, with mostly NaN for outputs."""
        diverged = []
        for planned, reasons in state.failures.items():
            is_all_nan = state.is_visit and not state.has_answers and set(reasons) == {NOT_A_NUMBER}
            if is_all_nan or 2 * reasons.count(NOT_A_NUMBER) > planned.requests:
                diverged.append(planned)
                continue
            failed = f"{len(reasons):,} request(s) failed ({reasons[0]})"
            cause = f"{planned.task.name} has no score for {state.label}: {failed}."
            state.results.report(InputError(cause, "Run again to retry only those."), self._problems)
        if diverged:
            training.record_diverged(self._database, state.job, diverged)
            tasks = listed([planned.task.name for planned in diverged], 3)
            remedy = "Go back to an earlier checkpoint."
            if state.job.engine.identity.get("dtype") == "float16":
                remedy = "If its weights are sound, float16 has overflowed: add --engine-arg dtype=bfloat16."
            error = InputError(f"{state.label} has diverged: {NOT_A_NUMBER}, so it has no score on {tasks}.", remedy)
            state.results.report(error, self._problems)
            state.has_diverged = True
        state.failures.clear()
        return bool(diverged)

    def end_scored(self) -> None:
        """Ends the jobs whose scoring is over."""
        finished = []
        for state in self.at(Stage.SCORING):
            if state.results.scoring:
                continue
            state.enter(Stage.DONE if state.results.are_complete or state.is_visit else Stage.FAILED)
            del self._unended[state.number]
            if state.results.stored_keys:
                responses.trim_journal(self._database, responses.Scope(*state.job.response_keys, self._since))
                self._packer.submit(records.pack, self._database.folder, state.job.fingerprint)
            self._release_lease(state)
            checkpoint = state.job.checkpoint
            if state.is_partner or (state.is_visit and not state.results.are_complete):
                continue
            if state.owes_results:
                if state.job.hashed:
                    key = queries.unfinished_key(checkpoint.model, checkpoint.name, self._run_id)
                    Memory(self._database).remember(key, [state.job.fingerprint])
                continue
            # A sweep can name one checkpoint twice, with other settings.
            owing = [other for other in self._by_checkpoint[checkpoint.model, checkpoint.name] if other.owes_results]
            owing = [other for other in owing if not other.is_visit]
            if all(other.job.checkpoint.copy != checkpoint.copy for other in owing):
                staging.unstage(self._database, state.job)
            if not owing:
                finished.append(checkpoint)
        sightings.finish(self._database, finished)

    def close(self) -> None:
        """Waits for the files of the ended jobs to be packed."""
        self._packer.shutdown()

    def _release_lease(self, state: JobState) -> None:
        if not state.has_lease:
            return
        # Copies of one checkpoint share a lease.
        keys = state.job.response_keys
        if not any(other.has_lease and other.job.response_keys == keys for other in self._unended.values()):
            leases.release(self._database, self._run_id, keys)
