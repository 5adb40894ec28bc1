"""Plans a sweep as `run` does, and then has a policy decide which of its requests are computed."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from evalsweep.orchestrator.api import Run
from evalsweep.orchestrator.driver.display import Display
from evalsweep.orchestrator.driver.steering import Steering
from evalsweep.orchestrator.forks import CallFailed
from evalsweep.orchestrator.plan.jobs import Job, PlannedResult
from evalsweep.orchestrator.plan.selection import Candidate
from evalsweep.orchestrator.policies.bisect import Bisection
from evalsweep.orchestrator.policies.race import Race
from evalsweep.orchestrator.scoring import objective as objectives
from evalsweep.orchestrator.scoring.marking import FindMeasure, MarkSamples, Measure
from evalsweep.orchestrator.scoring.objective import tasks_of
from evalsweep.orchestrator.search import broken, picture, verdicts
from evalsweep.orchestrator.store import runs, suites
from evalsweep.orchestrator.store.responses import Scope
from evalsweep.orchestrator.store.suites import Suite
from evalsweep.orchestrator.sweep.spec import Sweep
from evalsweep.orchestrator.text import is_numbered, listed
from evalsweep.tasks.definitions import Task, leaves
from evalsweep.tasks.errors import InputError


@dataclass(frozen=True, slots=True)
class Question:
    kind: Literal["race", "bisect"]
    margin: float
    error_rate: float
    metric: str | None
    filter: str | None
    order_seed: int
    good: int | None = None
    bad: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.margin < math.inf or (self.kind == "bisect" and not self.margin):
            raise InputError(f"the margin cannot be {self.margin}.", "Give it in the metric's units: 0.01 is a point.")
        if not 1e-9 <= self.error_rate < 1:
            raise InputError(f"the error rate cannot be {self.error_rate}.", "Give a chance, such as 0.05.")
        if self.good is not None and self.bad is not None and self.good >= self.bad:
            raise InputError("the good step must come before the bad one.", "Swap them.")


class Search(Run):
    def __init__(self, sweep: Sweep, question: Question, store: Path, display: Display, *, force: bool) -> None:
        if sweep.watch or sweep.stage:
            raise InputError(f"{question.kind} takes the checkpoints that are there.", "Leave out --watch and --stage.")
        sweep, self._suite = _with_members(sweep, store)
        super().__init__(sweep, store, display, force=force)
        self._question = question
        self._spec[question.kind] = dataclasses.asdict(question)
        self.verdict: dict[str, Any] = verdicts.blank(question.kind, question.margin, question.error_rate)

    def _narrowed(self, candidates: list[Candidate]) -> list[Candidate]:
        if dialogues := [task.name for task in self._selection.leaves if task.is_dialogue]:
            raise InputError(
                f"{self._question.kind} cannot take {dialogues[0]}, whose requests follow from its answers.",
                "Sweep it with `evalsweep run`, and ask `best` or `changes`.",
            )
        return _span(candidates, self._question) if self._question.kind == "bisect" else candidates

    def _compute(self, candidates: list[Candidate]) -> None:
        jobs = self._entrants(self._plan(candidates, will_run=True))
        question = self._question
        self._display.announce("finding the metric")
        named = question.metric, question.filter
        objective = objectives.define(jobs[0], self._suite, named, self._describe, self._store, question.order_seed)
        policy: Race | Bisection = Race(objective.size, question.margin, question.error_rate)
        if question.kind == "bisect":
            knows_good = question.good is not None
            policy = Bisection(objective.size, question.margin, question.error_rate, knows_good=knows_good)
        mark = functools.partial(self._mark, objective)
        steering = Steering(jobs, objective, policy, mark, self._outcome, self._problems, self._log)
        self._outcome.requests.total = sum(job.requests for job in jobs)

        def current() -> dict[str, Any]:
            return self.verdict | verdicts.of(policy, steering, objective, jobs, self._outcome)

        self._display.picture = picture.Picture(current)
        try:
            run_id = self._drive(candidates, [], steering)
        finally:
            self._display.picture = None
        self.verdict = current()
        if isinstance(policy, Bisection) and policy.finding and policy.drops:
            self.verdict |= broken.of_drop(self._database, self._since, policy.drops[0], steering, objective, jobs)
        runs.set_verdict(self._database, run_id, self.verdict)

    def _entrants(self, jobs: list[Job]) -> list[Job]:
        """Returns the jobs that have all the tasks, oldest first for a bisection, and otherwise newest first."""
        if not (jobs := list(filter(self._has_all_tasks, jobs))):  # Part of a group or a suite is another question.
            raise self._problems.as_error()
        shapes = {tuple((planned.task.name, planned.options.get("limit")) for planned in tasks_of(job)) for job in jobs}
        if len(shapes) > 1:
            raise InputError("these checkpoints are not given the same samples.", "Set --limit for all of them.")
        labels = [job.checkpoint.label for job in jobs]
        if twice := sorted({label for label in labels if labels.count(label) > 1}):
            raise InputError(f"the sweep has {listed(twice, 3)} twice.", "Give each entry a `model` of its own.")
        if len(jobs) < 2 and self._question.kind == "bisect":
            raise InputError("fewer than two of these checkpoints can be run.", "Mend the others, or name more.")
        if self._question.kind == "bisect":
            return sorted(jobs, key=lambda job: job.checkpoint.place())

        def turn(job: Job) -> tuple[object, ...]:
            """Of equal checkpoints the first wins, which should be a numbered one and not its copy, the final save."""
            checkpoint = job.checkpoint
            return is_numbered(checkpoint.model, checkpoint.name, checkpoint.step), *checkpoint.place()

        return sorted(jobs, key=turn, reverse=True)

    def _has_all_tasks(self, job: Job) -> bool:
        digests = self._selection.definitions
        named = (task for _, definition in self._selection.tasks(job.checkpoint.spec) for task in leaves(definition))
        return {digests[id(task)] for task in named} == {digests[id(planned.task)] for planned in tasks_of(job)}

    def _describe(self, planned: PlannedResult, metric: str | None, name: str | None) -> Measure:
        assert isinstance(planned.task, Task) and planned.prepared
        call = FindMeasure(self._store, planned.task, planned.prepared, self._sweep.score_timeout, metric, name)
        try:
            return self._process.submit(call).result()
        except CallFailed as error:
            raise InputError(f"{planned.task.name}'s metrics cannot be read: {error}", "Mend the task.") from None

    def _mark(self, objective: objectives.Objective, job: Job, task: int, places: Sequence[int]) -> Future[list[float]]:
        planned, scope = tasks_of(job)[task], Scope(*job.response_keys, self._since)
        assert isinstance(planned.task, Task) and planned.prepared
        given = self._store, planned.task, planned.prepared, self._sweep.score_timeout
        future = self._process.submit(MarkSamples(*given, scope, objective.terms[task].measure, places))
        future.add_done_callback(lambda _: self._events.put(None))  # It wakes the loop.
        return future


def _with_members(sweep: Sweep, store: Path) -> tuple[Sweep, Suite | None]:
    """Puts a suite's members in its place. A member that is a file of questions is named beside it."""
    for entry in sweep.tasks:
        if (suite := suites.read(store, entry.name)) and not suite.is_group:
            others = [other for other in sweep.tasks if other is not entry]
            given = {name for other in others for name in (Path(other.name).stem, Path(other.name).name)}
            members = [entry.model_copy(update={"name": one.task}) for one in suite.members if one.task not in given]
            return sweep.model_copy(update={"tasks": [*members, *others]}), suite
    return sweep, None


def _span(candidates: list[Candidate], question: Question) -> list[Candidate]:
    """Returns one run's checkpoints from the good step to the bad one."""
    if len(models := sorted({candidate.checkpoint.model for candidate in candidates})) > 1:
        raise InputError(
            f"bisect takes one run, and these are {listed(models)}.", "Name one, or join them with --model."
        )
    steps = sorted({step for candidate in candidates if (step := candidate.checkpoint.step) is not None})
    if len(steps) < 2:
        raise InputError("bisect needs two checkpoints with steps.", "Name a run's folder, or give --step-pattern.")
    for flag, step in (("--good", question.good), ("--bad", question.bad)):
        if step is not None and step not in steps:
            nearest = min(steps, key=lambda other: abs(other - step))
            raise InputError(f"{models[0]} has no checkpoint at {flag} {step}.", f"The nearest step is {nearest}.")
    first, last = (
        steps[0] if question.good is None else question.good,
        steps[-1] if question.bad is None else question.bad,
    )
    if first >= last:
        raise InputError(f"no checkpoint lies on the other side of step {first}.", "Change --good or --bad.")
    return [one for one in candidates if one.checkpoint.step is not None and first <= one.checkpoint.step <= last]
