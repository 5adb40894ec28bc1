"""Works out the one score that a race or a bisection is about, as a weighted mean over the samples of its tasks."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalsweep.orchestrator.history.choices import ChoiceReader
from evalsweep.orchestrator.history.suites import averaging_of
from evalsweep.orchestrator.plan.jobs import Job, PlannedResult
from evalsweep.orchestrator.scoring.marking import Measure
from evalsweep.orchestrator.store.suites import Member, Suite
from evalsweep.orchestrator.text import listed
from evalsweep.tasks.definitions import Group
from evalsweep.tasks.errors import InputError

Describe = Callable[[PlannedResult, str | None, str | None], Measure]
"""It finds a task's measure, given the metric and the filter if they are named."""


class Term(NamedTuple):
    """This is one task's part in the score."""

    task: str
    measure: Measure
    weight: float
    chance: float = 0
    length: int | None = None
    """It tells RULER's tasks of one name apart."""


@dataclass(frozen=True, slots=True)
class Objective:
    name: str
    terms: Sequence[Term]
    """They follow the order of `tasks_of` a job."""
    ranks: Sequence[NDArray[np.int64]]
    """For each task, it has each sample's place in the one order that all checkpoints take them in."""

    @property
    def size(self) -> int:
        return sum(term.measure.samples for term in self.terms)

    @property
    def sign(self) -> int:
        return self.terms[0].measure.sign

    @property
    def metric(self) -> str:
        return " and ".join(dict.fromkeys(term.measure.metric for term in self.terms))

    @property
    def reach(self) -> float | None:
        """Returns how far two weighted marks of a sample can lie apart, if the marks have bounds."""
        is_bounded = all(term.measure.may_be_bounded for term in self.terms)
        return max(abs(self.factor(term)) for term in self.terms) if is_bounded else None

    def factor(self, term: Term) -> float:
        """Marks times this have the score as their plain mean, with its sign so that higher is better."""
        return self.sign * term.weight * self.size / term.measure.samples

    def score(self, mean: float) -> float:
        """Turns a mean of weighted marks into the score as queries show it."""
        return self.sign * mean - sum(term.weight * term.chance for term in self.terms)

    def between(self, start: int, end: int) -> Iterator[tuple[int, list[int]]]:
        """Yields each task's number, with the places of its samples in this part of the order."""
        for number, ranks in enumerate(self.ranks):
            if places := np.flatnonzero((start <= ranks) & (ranks < end)).tolist():
                yield number, places


def tasks_of(job: Job) -> list[PlannedResult]:
    return [planned for planned in job.results if planned.prepared]


def define(
    job: Job, suite: Suite | None, named: tuple[str | None, str | None], describe: Describe, store: Path, seed: int
) -> Objective:
    """Without a suite, the job's top-level tasks and groups count alike. `named` has the metric and the filter."""
    tasks, tops = tasks_of(job), _tops(job)
    members = {member.task: member for member in suite.members} if suite else {}
    if strays := [top.task.name for top in tops if suite and top.task.name not in members]:
        raise InputError(f"{listed(strays)} is no member of the suite.", "Name the suite alone.")
    chosen = [members.get(top.task.name) or Member(top.task.name) for top in tops]
    terms: dict[PlannedResult, Term] = {}
    for top, member in zip(tops, chosen, strict=True):
        inner = _inner_terms(top, named[0] or member.metric, named[1] or member.filter, describe)
        chance = _chance(member, inner, store) if suite and suite.scaled and not named[0] else 0
        weight = member.weight / sum(other.weight for other in chosen) / (1 - chance)
        for planned, term in inner.items():
            if planned in terms:
                raise InputError(f"{term.task} is in two of these groups, and would count twice.", "Name one of them.")
            terms[planned] = term._replace(
                weight=weight * term.weight, chance=chance, length=planned.options.get("length")
            )
    ordered = [terms[planned] for planned in tasks]
    kinds = {term.measure.metric if not term.measure.may_be_bounded else term.measure.sign for term in ordered}
    if len(kinds) > 1:
        metrics = listed(list(dict.fromkeys(term.measure.metric for term in ordered)))
        raise InputError(f"{metrics} are not on one scale, and cannot be averaged.", "Name one task, or one --metric.")
    name = suite.name if suite else ", ".join(dict.fromkeys(top.task.name for top in tops))
    return Objective(name, ordered, ranks_of(ordered, seed))


def _tops(job: Job) -> list[PlannedResult]:
    """Returns the tasks and groups that no other group averages."""

    def is_within(planned: PlannedResult, group: PlannedResult) -> bool:
        inner, outer = ({one.keys for one in part.members or [part]} for part in (planned, group))
        return inner <= outer and job.results.index(planned) < job.results.index(group)

    groups = [planned for planned in job.results if planned.members]
    return [planned for planned in job.results if not any(is_within(planned, group) for group in groups)]


def _inner_terms(
    top: PlannedResult, metric: str | None, name: str | None, describe: Describe
) -> dict[PlannedResult, Term]:
    if not isinstance(top.task, Group):
        return {top: Term(top.task.name, describe(top, metric, name), 1)}
    if (averaging := averaging_of(top.task)) is None:
        raise InputError(f"{top.task.name} averages its tasks with code of its own.", "Name its tasks instead.")
    settings = next((entry for entry in averaging.metrics if entry["metric"] == metric), averaging.metrics[0])
    name = name or next(iter(settings["filters"]), None)
    measures = {member: describe(member, metric or settings["metric"], name) for member in top.members}
    sizes = {member: measure.samples if settings["weight_by_size"] else 1 for member, measure in measures.items()}
    return {member: Term(member.task.name, measures[member], sizes[member] / sum(sizes.values())) for member in sizes}


def _chance(member: Member, terms: dict[PlannedResult, Term], store: Path) -> float:
    if member.chance is not None:
        return member.chance
    reader = ChoiceReader(store)
    rows = [(term.weight, {"shards": planned.prepared.shards}) for planned, term in terms.items() if planned.prepared]
    return sum(weight * reader.chance(row) for weight, row in rows)


def ranks_of(terms: Sequence[Term], seed: int) -> list[NDArray[np.int64]]:
    """The order comes from a hash, so that no library's next release can change it."""
    names = (f"{seed} {term.task} {term.length}" for term in terms)
    lots = (
        hashlib.shake_128(name.encode()).digest(8 * term.measure.samples)
        for name, term in zip(names, terms, strict=True)
    )
    ranks = np.argsort(np.argsort(np.frombuffer(b"".join(lots), "<u8"), kind="stable"))
    return np.split(ranks, list(itertools.accumulate(term.measure.samples for term in terms))[:-1])
