"""Gives results their smooth metrics, and their chance scores. Both are worked out once, and then remembered."""

import fnmatch
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from evalsweep.orchestrator.history.choices import ChoiceReader
from evalsweep.orchestrator.store import derived, queries
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.tasks.errors import InputError

METRICS = {"answer_bpb": False, "answer_prob": True, "answer_margin": True}
"""Each says whether a higher value is better."""

Summary = dict[str, tuple[float, float | None, int]]
"""It has each metric's value, standard error and number of samples."""

_GUESSABLE = re.compile(
    r"acc(_\w+)?|answer_prob|exact_match|em|extractive_match|(pass|maj|avg)@\d+|\d+|.*_acc|math_verify"
)


def named(patterns: Sequence[str]) -> list[str]:
    """Only a pattern that begins as their names do asks for them, so that `*` gives what it always gave."""
    asking = [pattern for pattern in patterns if pattern.startswith("answer_")]
    return [metric for metric in METRICS if any(fnmatch.fnmatchcase(metric, pattern) for pattern in asking)]


class SmoothReader:
    def __init__(self, database: Database, notice: Callable[[str], None] = lambda _: None) -> None:
        self._database = database
        self._notice = notice
        self._choices = ChoiceReader(database.folder)
        self._chances: dict[str, float | None] = {}

    def rows(self, results: Sequence[Row], metrics: Sequence[str]) -> list[Row]:
        """Takes the main score of each result, and returns those of these metrics that it has."""
        summaries = self._summaries(results)
        return [
            result
            | dict(zip(("value", "stderr", "n"), summary[metric], strict=True))
            | {"metric": metric, "higher_is_better": METRICS[metric], "main": False}
            for result in results
            for metric in metrics
            if metric in (summary := summaries.get(result["record"], {}))
        ]

    def chance(self, row: Row) -> float | None:
        """Returns what guessing scores, or None where that has no meaning, or is unknown for want of samples."""
        if row["metric"] in ("mcc", "scaled score"):
            return 0
        if parts := row.get("parts"):
            chances = [self.chance(part) for _, part in parts]
            return (
                None if None in chances else sum(part[0] * (one or 0) for part, one in zip(parts, chances, strict=True))
            )
        if not _GUESSABLE.fullmatch(row["metric"]) or (row["metric"] == "exact_match" and "gen" not in row["options"]):
            return None
        if (key := row["task_hash"]) not in self._chances:
            if not (known := derived.recall(self._database, "chance", [key])):
                derived.remember(self._database, "chance", known := {key: self._work_out_chance(row)})
            self._chances[key] = known[key]
        chance = self._chances[key]
        # The best of several guesses is right more often than one.
        tries = int(row["metric"][5:]) if row["metric"].startswith("pass@") else 1
        return chance if chance is None or tries == 1 else 1 - (1 - chance) ** tries

    def _work_out_chance(self, row: Row) -> float | None:
        if not row["members"]:
            return self._choices.chance(row) if row["shards"] else None
        members, weights = self._members(row)
        chances = [self._work_out_chance(member) for member in members]
        if not chances or None in chances:
            return None
        return sum(weight * (chance or 0) for weight, chance in zip(weights, chances, strict=True))

    def _summaries(self, results: Sequence[Row]) -> dict[str, Summary]:
        known = derived.recall(self._database, "smooth", {result["record"] for result in results})
        fresh = {}
        for result in sorted(results, key=lambda result: result["task_hash"]):
            if result["record"] not in known:
                try:
                    summary = self._of_group(result) if result["members"] else self._of_task(result)
                    known[result["record"]] = fresh[result["record"]] = summary
                except InputError as error:
                    self._notice(str(error))
        derived.remember(self._database, "smooth", fresh)
        return known

    def _of_task(self, result: Row) -> Summary:
        return {metric: _summary(list(marks.values())) for metric, marks in self._choices.marks(result).items()}

    def _of_group(self, group: Row) -> Summary:
        """A group has the metrics that all its tasks have."""
        members, weights = self._members(group)
        summaries = self._summaries(members)
        if any(member["record"] not in summaries for member in members):
            raise InputError(f"{group['task']} has no smooth metrics, since a file of one of its tasks is damaged.")
        of_group: Summary = {}
        for metric in METRICS:
            parts: list[Any] = [summaries[member["record"]].get(metric) for member in members]
            if parts and all(parts):
                values, stderrs, counts = zip(*parts, strict=True)
                of_group[metric] = (*weighted(values, stderrs, weights), sum(counts))
        return of_group

    def _members(self, group: Row) -> tuple[list[Row], list[float]]:
        """Returns the tasks in a group's main score, with the weights that give it: by their samples, or else alike."""
        members = queries.members(self._database, group, Filter(metrics=[group["metric"]], filters=[group["filter"]]))
        if not members or any(row["value"] is None or not row["n"] for row in (group, *members)):
            return [], []
        by_sample = [member["n"] / sum(other["n"] for other in members) for member in members]
        average = sum(weight * member["value"] for weight, member in zip(by_sample, members, strict=True))
        plain = sum(member["value"] for member in members) / len(members)
        # If both give the score, as when all tasks score 0, the size of its standard error is no guide either.
        is_by_sample = abs(average - group["value"]) <= abs(plain - group["value"]) + 1e-12
        return members, by_sample if is_by_sample else [1 / len(members)] * len(members)


def weighted(
    values: Sequence[float], stderrs: Sequence[float | None], weights: Sequence[float]
) -> tuple[float, float | None]:
    """Returns a weighted sum of independent scores, and its standard error."""
    value = math.fsum(weight * value for weight, value in zip(weights, values, strict=True))
    if None in stderrs:
        return value, None
    return value, math.hypot(*(weight * (stderr or 0) for weight, stderr in zip(weights, stderrs, strict=True)))


def _summary(marks: Sequence[float]) -> tuple[float, float | None, int]:
    n = len(marks)
    mean = math.fsum(marks) / n
    return mean, math.sqrt(math.fsum((mark - mean) ** 2 for mark in marks) / (n - 1) / n) if n > 1 else None, n
