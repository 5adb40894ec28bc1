"""Carries out a policy within the driver's loop: admits its visits, holds back their requests, and gathers the marks.

A visit is an ordinary job, whose pending requests are released only as far as the policy's order of samples has come.
So a task is scored, as ever, when all its requests are answered, and what a visit leaves is there for any later run.
"""

import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from evalsweep.orchestrator.driver.jobs import JobState
from evalsweep.orchestrator.forks import CallFailed
from evalsweep.orchestrator.outcome import Outcome, Problems
from evalsweep.orchestrator.plan.jobs import Job
from evalsweep.orchestrator.plan.pending import PendingRequests
from evalsweep.orchestrator.policies.policy import Array, Policy
from evalsweep.orchestrator.policies.rounds import Prices, Rounds
from evalsweep.orchestrator.scoring.objective import Objective, Term, tasks_of
from evalsweep.orchestrator.scoring.recorder import not_scored
from evalsweep.tasks.errors import InputError
from evalsweep.workers import messages

Mark = Callable[[Job, int, Sequence[int]], Future[list[float]]]
"""It starts marking these samples of the job's task with this number."""

_WORST_UNBOUNDED = -1e6


@dataclass(slots=True)
class _Part:
    """These samples of one checkpoint are being marked."""

    start: int
    end: int
    calls: list[tuple[int, Sequence[int], Future[list[float]]]]


@dataclass(slots=True)
class _Checkpoint:
    job: Job
    visit: JobState | None = None
    held: list[range] = field(default_factory=list)
    """Its visit has these requests pending."""
    released: int = 0
    """The requests of this many samples have been released in its visit."""
    sent_to_mark: int = 0
    parts: list[_Part] = field(default_factory=list)


class Steering:
    def __init__(
        self,
        jobs: Sequence[Job],
        objective: Objective,
        policy: Policy,
        mark: Mark,
        outcome: Outcome,
        problems: Problems,
        log: Path,
    ) -> None:
        """The policy knows a job by its place among the `jobs`."""
        self.rounds = Rounds(policy, len(jobs), objective.reach)
        self.diverged: set[int] = set()
        self._checkpoints = list(map(_Checkpoint, jobs))
        self._numbers = {job: number for number, job in enumerate(jobs)}
        self._objective = objective
        self._mark = mark
        self._outcome = outcome
        self._problems = problems
        self._log = log
        self._starts: list[float] = []
        self._swaps: list[float] = []
        self._can_swap = len({job.setup_key for job in jobs}) < len(jobs)
        self._workers: set[int] = set()
        self._ranks: tuple[object, Any] | None = None

    def due(self) -> list[Job]:
        """Takes in the marks that have come, and returns the jobs to admit. The newest checkpoint goes first."""
        for number, checkpoint in enumerate(self._checkpoints):
            while checkpoint.parts and all(future.done() for *_, future in checkpoint.parts[0].calls):
                self._take_marks(number, checkpoint.parts.pop(0))
        due = (self._checkpoints[number] for number in self.rounds.due())
        return [checkpoint.job for checkpoint in due if not checkpoint.visit or checkpoint.visit.has_ended]

    def admitted(self, state: JobState) -> None:
        checkpoint = self._checkpoints[self._numbers[state.job]]
        state.is_visit, state.is_repeat = True, checkpoint.visit is not None
        checkpoint.visit = state

    def opened(self, state: JobState, requests: list[range]) -> None:
        checkpoint = self._checkpoints[self._numbers[state.job]]
        checkpoint.held, checkpoint.released = requests, 0

    def loaded(self, event: messages.Loaded, *, can_swap: bool) -> None:
        self.rounds.loads += 1
        self._can_swap &= can_swap and (event.swapped or event.worker not in self._workers)
        self._workers.add(event.worker)
        (self._swaps if event.swapped else self._starts).append(event.seconds)

    def release(self, state: JobState, pending: PendingRequests, *, is_awaited: bool) -> list[range]:
        """Returns the visit's next requests, or none if it is to end. All earlier ones must be in the store."""
        checkpoint = self._checkpoints[number := self._numbers[state.job]]
        self._price(is_awaited=is_awaited)
        while number in self.rounds.marks:
            self._send_to_mark(checkpoint, self.rounds.reached[number])
            start, end = checkpoint.released, self.rounds.go_on(number, is_awaited=is_awaited)
            if end == checkpoint.sent_to_mark:
                break
            checkpoint.released = end
            if checkpoint.held and (requests := self._within(state.job, pending, checkpoint.held, start, end)):
                return requests
        return []

    def failed(self, state: JobState, *, has_diverged: bool) -> None:
        """To a bisection, a checkpoint that has diverged is the worst that there can be. Any other failure leaves."""
        number = self._numbers[state.job]
        self._checkpoints[number].parts.clear()
        if has_diverged:
            self.diverged.add(number)
        if has_diverged and not self.rounds.policy.is_broad:
            rest = np.full(self._objective.size, _WORST_UNBOUNDED)
            if self.rounds.reach is not None:
                for term, ranks in zip(self._objective.terms, self._objective.ranks, strict=True):
                    rest[ranks] = min(0, self._objective.factor(term))
            self.rounds.marked(number, rest[len(self.rounds.marks[number]) :])
        else:
            self.rounds.failed(number)

    def _within(self, job: Job, pending: PendingRequests, held: list[range], start: int, end: int) -> list[range]:
        # Most jobs have the same index, and the same tasks missing.
        if not self._ranks or self._ranks[0] is not pending.index:
            by_task = dict(zip(tasks_of(job), self._objective.ranks, strict=True))
            self._ranks = pending.index, pending.index.ranks([by_task[planned] for planned in pending.left])
        return pending.index.within(held, self._ranks[1], start, end)

    def _price(self, *, is_awaited: bool) -> None:
        """What a load costs is unknown until a swap has been timed, if the next will be one."""
        computed, loads = self._outcome.requests.computed, self._swaps or self._starts
        if computed and loads and (self._swaps or not self._can_swap or not is_awaited):
            per_sample = self._checkpoints[0].job.requests / self._objective.size
            sample = self._outcome.seconds["computing"] / computed * per_sample
            self.rounds.priced(Prices(statistics.median(loads), sample))

    def _send_to_mark(self, checkpoint: _Checkpoint, end: int) -> None:
        if (start := checkpoint.sent_to_mark) < end:
            samples = self._objective.between(start, end)
            calls = [(task, places, self._mark(checkpoint.job, task, places)) for task, places in samples]
            checkpoint.parts.append(_Part(start, end, list(calls)))
            checkpoint.sent_to_mark = end

    def _take_marks(self, number: int, part: _Part) -> None:
        marks: Array = np.empty(part.end - part.start)
        is_bounded = True
        for task, places, future in part.calls:
            term = self._objective.terms[task]
            try:
                values = np.array(future.result())
            except (CallFailed, InputError) as error:
                return self._not_marked(number, term, error)
            is_bounded &= bool(((values >= 0) & (values <= 1)).all())
            marks[self._objective.ranks[task][places] - part.start] = self._objective.factor(term) * values
        return self.rounds.marked(number, marks, is_bounded=is_bounded)

    def _not_marked(self, number: int, term: Term, error: CallFailed | InputError) -> None:
        checkpoint = self._checkpoints[number]
        self._problems.add(not_scored(checkpoint.job, term.task, error, self._log), of_input=False)
        checkpoint.parts.clear()
        self.rounds.failed(number)
