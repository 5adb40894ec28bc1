"""Averages stored scores into those of a suite, or of an lm-eval group whose tasks were run without it."""

import fnmatch
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

from evalsweep.orchestrator.history import series
from evalsweep.orchestrator.history.smooth import SmoothReader, weighted
from evalsweep.orchestrator.store import queries
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.queries import Row
from evalsweep.orchestrator.store.suites import Averaging, Member, Suite
from evalsweep.orchestrator.text import listed
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.keys import digest, group_variant
from evalsweep.tasks.scores import Score, main_score

OWN_METRICS = {False: "score", True: "scaled score"}
"""A suite's own average has one of these names, by whether the suite is scaled."""

_FIRST_ID = 1 << 48
"""An average has an id above every stored result's."""

Results = dict[str, list[Row]]
"""It has the scores of one result of each task."""


class Averager:
    def __init__(
        self, database: Database, smooth: SmoothReader, variants: Sequence[str], notice: Callable[[str], None]
    ) -> None:
        """Where a task has several variants, those that begin as `variants` do are taken first."""
        self._database = database
        self._smooth = smooth
        self._variants = tuple(variants)
        self._notice = notice

    def group(self, name: str, averaging: Averaging, rows: Sequence[Row]) -> Iterator[Row]:
        """Yields the scores that a run of the group would have stored, from all the scores of its tasks."""
        for results in self._complete(name, averaging.tasks, rows):
            firsts = [scores[0] for scores in results.values()]
            shared = _shared_fields(name, firsts, group_variant(averaging.digest, [row["variant"] for row in firsts]))
            shared["members"] = [row["task_hash"] for row in firsts]
            averages = [average for settings in averaging.metrics for average in _as_lm_eval(results, **settings)]
            scores = [Score(**average) for average in averages]
            for average, score in zip(averages, scores, strict=True):
                yield shared | average | {"main": score is main_score(scores)}

    def suite(self, suite: Suite, rows: Sequence[Row], *, own: bool, metrics: Sequence[str]) -> Iterator[Row]:
        """Yields the suite's `own` average, and that of each of the `metrics` which all its members have."""
        lacking: dict[str, list[Row]] = defaultdict(list)
        definition = [[one.task, one.weight, one.metric, one.filter, one.chance] for one in suite.members]
        for results in self._complete(suite.name, [member.task for member in suite.members], rows):
            firsts = [scores[0] for scores in results.values()]
            variant = digest([definition, suite.scaled, [row["variant"] for row in firsts]])
            shared = _shared_fields(suite.name, firsts, variant)
            had = dict.fromkeys(row["metric"] for scores in results.values() for row in scores)
            asked = [name for name in had if any(fnmatch.fnmatchcase(name, pattern) for pattern in metrics)]
            for metric in [None] * own + asked:
                scores = [_score_of(member, results[member.task], metric) for member in suite.members]
                if all(scores):
                    yield shared | self._average(suite, list(filter(None, scores)), metric)
                elif metric is None or metric in metrics:
                    without = [member for member, score in zip(suite.members, scores, strict=True) if not score]
                    what = listed([f"{member.task}'s {metric or member.metric or 'score'}" for member in without])
                    lacking[what].append(firsts[0])
        self._name_lacking(suite.name, lacking)

    def _average(self, suite: Suite, scores: Sequence[Row], metric: str | None) -> Row:
        if len({series.sign(row) for row in scores}) > 1:
            lower = next(row for row in scores if series.sign(row) < 0)
            raise InputError(
                f"{suite.name} cannot average {lower['task']}'s {lower['metric']}, where less is better, with others.",
                f"Define it again, with --metric {lower['task']}=NAME or without that task.",
            )
        is_mixed = len({row["metric"] for row in scores}) > 1 or (suite.scaled and metric is None)
        if large := next((row for row in scores if is_mixed and (abs(row["value"]) > 1 or series.sign(row) < 0)), None):
            raise InputError(
                f"{suite.name} cannot take {large['task']}'s {large['metric']}, which is no share from 0 to 1.",
                "Define it again with one metric for all and no --scale, or without that task.",
            )
        total = sum(member.weight for member in suite.members)
        is_scaled = suite.scaled and metric is None
        chances = [self._chance(suite, *pair) if is_scaled else 0 for pair in zip(suite.members, scores, strict=True)]
        weights = [member.weight / total / (1 - chance) for member, chance in zip(suite.members, chances, strict=True)]
        above = [row["value"] - chance for row, chance in zip(scores, chances, strict=True)]
        value, stderr = weighted(above, [row["stderr"] for row in scores], weights)
        counts = [row["n"] for row in scores]
        return {
            "metric": metric or OWN_METRICS[suite.scaled],
            "filter": "none",
            "value": value,
            "stderr": stderr,
            "n": None if None in counts else sum(counts),
            "higher_is_better": series.sign(scores[0]) > 0,
            "main": metric is None,
            "parts": list(zip(weights, scores, strict=True)),
        }

    def _chance(self, suite: Suite, member: Member, row: Row) -> float:
        chance = self._smooth.chance(row) if member.chance is None else member.chance
        if chance is None or chance >= 1:
            raise InputError(
                f"{suite.name} is scaled, and what guessing scores on {member.task}'s {row['metric']} is not known.",
                f"Define it again, with --chance {member.task}=X.",
            )
        return chance

    def _complete(self, name: str, tasks: Sequence[str], rows: Sequence[Row]) -> Iterator[Results]:
        """Yields a result of each task, for each subject that has them all. Only its newest weights count."""
        by_result = list(series.grouped(rows, itemgetter("id")).values())
        variants = series.grouped({row["variant"]: row for row in rows}.values(), itemgetter("task"))
        several = [task for task in tasks if len(variants.get(task, ())) > 1]
        uses = queries.variant_counts(self._database, several) if several else {}

        def preference(scores: Sequence[Row]) -> tuple[Any, ...]:
            row = scores[0]
            is_named = row["variant"].startswith(self._variants)
            return is_named, row["limit"] or math.inf, uses.get(row["variant"], 0), row["variant"], row["id"]

        lacking: dict[str, list[Row]] = defaultdict(list)
        by_subject: dict[Any, list[list[Row]]] = defaultdict(list)
        for scores in by_result:
            by_subject[series.subject(scores[0])].append(scores)
        for of_subject in by_subject.values():
            newest = max((scores[0] for scores in of_subject), key=itemgetter("finished_at"))
            # An imported result's fingerprint is only its name.
            alike = [one for one in of_subject if newest["source"] or one[0]["fingerprint"] == newest["fingerprint"]]
            results = {scores[0]["task"]: scores for scores in (sorted(alike, key=preference) if several else alike)}
            if missing := [task for task in tasks if task not in results]:
                lacking[listed(missing)].append(newest)
            else:
                yield {task: results[task] for task in tasks}
        self._name_lacking(name, lacking)
        if several and not self._variants:
            self._notice(
                f"{name} takes the fullest, then the commonest variant of {listed(several)}. --variant picks another."
            )

    def _name_lacking(self, name: str, lacking: Mapping[str, Sequence[Row]]) -> None:
        for what, subjects in lacking.items():
            whose = listed(list(dict.fromkeys(map(series.checkpoint_name, subjects))), 3)
            self._notice(f"{name} has no score for {whose}, for want of {what}.")


def _score_of(member: Member, scores: Sequence[Row], metric: str | None) -> Row | None:
    name = metric or member.metric
    fitting = [row for row in scores if name in (None, row["metric"]) and member.filter in (None, row["filter"])]
    score = min(fitting, key=lambda row: not row["main"], default=None)
    return score if score and score["value"] is not None else None


def _shared_fields(name: str, members: Sequence[Row], variant: str) -> Row:
    """Returns all of an average's row but its score."""
    first, key = members[0], digest([name, variant, [row["id"] for row in members]])
    options = {
        option: value
        for option, value in first["options"].items()
        if all(row["options"].get(option) == value for row in members)
    }
    if limits := [row["limit"] for row in members if row["limit"]]:
        options["limit"] = max(row["options"]["limit"] for row in members if row["limit"])
    counts = {count: [row[count] for row in members] for count in ("truncated", "capped")}
    return (
        first
        | {count: None if None in values else sum(values) for count, values in counts.items()}
        | {"task": name, "variant": variant, "options": options, "limit": max(limits, default=None)}
        | {"task_hash": digest([name, variant, [row["task_hash"] for row in members]]), "length": options.get("length")}
        | {"window": next((row["window"] for row in members if row["window"]), None)}
        | {"tags": [tag for tag in first["tags"] if all(tag in row["tags"] for row in members)]}
        | {"finished_at": max(row["finished_at"] for row in members), "run": max(row["run"] for row in members)}
        | {"id": _FIRST_ID + int(key[:12], 16), "record": digest([name, variant, [row["record"] for row in members]])}
        | {"file": None, "shards": [], "members": [], "total": None}
    )


def _as_lm_eval(results: Results, metric: str, filters: Sequence[str], *, weight_by_size: bool) -> Iterator[Row]:
    """lm-eval averages the tasks that have the metric, and pools their variances if it weighs them by size."""
    having = (row for scores in results.values() for row in scores if row["metric"] == metric)
    for name, rows in series.grouped(having, itemgetter("filter")).items():
        if (filters and name not in filters) or any(row["value"] is None or not row["n"] for row in rows):
            continue
        sizes, stderrs = [row["n"] for row in rows], [row["stderr"] for row in rows]
        weights = [size / sum(sizes) if weight_by_size else 1 / len(rows) for size in sizes]
        value, stderr = weighted([row["value"] for row in rows], stderrs, weights)
        if weight_by_size and stderr is not None:
            squares = sum((size - 1) * size * error**2 for size, error in zip(sizes, stderrs, strict=True))
            stderr = math.sqrt(squares / max(1, sum(sizes) - len(rows)) / sum(sizes))
        score = {"metric": metric, "filter": name, "value": value, "stderr": stderr, "n": sum(sizes)}
        yield score | {"higher_is_better": rows[-1]["higher_is_better"]}
