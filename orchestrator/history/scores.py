"""Reads scores for every query: those that are stored, and where they are named, smooth metrics and averages.

A row that is worked out has the fields of a stored one. A suite's also has `parts`: its members' rows, each with its
weight.
"""

import dataclasses
import fnmatch
from collections.abc import Callable, Iterable, Mapping, Sequence

from evalsweep.orchestrator.history import intervals, series, smooth
from evalsweep.orchestrator.history.averages import OWN_METRICS, Averager
from evalsweep.orchestrator.history.axes import Axes
from evalsweep.orchestrator.store import queries, runs, suites, training
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.orchestrator.store.suites import Averaging, Suite
from evalsweep.orchestrator.text import listed

Notice = Callable[[str], None]

COLUMNS = queries.SCORE_COLUMNS | {"low": float, "high": float, "tokens": int, "flops": float}
_OF_MEASURE = ("metric", "filter", "higher_is_better", "options", "category")


def ignore(_: str) -> None:
    pass


def public(rows: Iterable[Row]) -> list[Row]:
    """Returns the rows without the fields that say where a result's samples lie."""
    return [{name: row[name] for name in (*COLUMNS, "category") if name in row} for row in rows]


def read(
    database: Database, wanted: Filter, *, main: bool = False, notice: Notice = ignore, trial: Suite | None = None
) -> list[Row]:
    """Returns the wanted scores. `main` keeps each result's main one, unless the filter names metrics or filters.

    A `trial` is a suite that is not stored yet.
    """
    named = [trial] if trial else [suites.read(database.folder, name) for name in dict.fromkeys(wanted.tasks)]
    rows = _Reader(database, wanted, notice).read(list(filter(None, named)), main=main)
    return complete(database, rows, wanted.tokens_per_step)


def of_results(database: Database, ids: Sequence[int], metrics: Sequence[str] = ()) -> list[Row]:
    """Returns these results' stored scores, and those of the smooth metrics that are named."""
    rows = queries.scores_of(database, ids) if ids else []
    if names := smooth.named(metrics):
        rows = in_order([*rows, *smooth.SmoothReader(database).rows([row for row in rows if row["main"]], names)])
    return complete(database, rows)


def members(database: Database, group: Row, wanted: Filter) -> list[Row]:
    """Returns the wanted scores of a group's tasks."""
    rows = queries.members(database, group, wanted)
    if names := smooth.named(wanted.metrics):
        mains = [row for row in queries.members(database, group, Filter()) if row["main"]]
        rows += smooth.SmoothReader(database).rows(mains, names)
    return rows


def complete(database: Database, rows: list[Row], tokens_per_step: int | None = None) -> list[Row]:
    """Gives each row its interval, its place in tokens and FLOPs, and the options that were `chosen` for its run."""
    axes = Axes(database, {row["model"] for row in rows}, tokens_per_step)
    places = {place: axes.of(*place) for place in {(row["model"], row["checkpoint"], row["step"]) for row in rows}}
    chosen = runs.chosen_options(database, {row["run"] for row in rows})
    for row in rows:
        row["low"], row["high"] = intervals.of(row)
        row["tokens"], row["flops"] = places[row["model"], row["checkpoint"], row["step"]]
        # An entry may be of a group, as `mmlu` is, or of a file.
        entries, task = chosen.get(row["run"], ()), row["task"]
        row["chosen"] = [option for entry, option in entries if task.startswith(entry) or task in entry]
    return rows


def diverged(database: Database, wanted: Filter, beside: Sequence[Row] = ()) -> list[Row]:
    """Returns a row with no value for each task on which a checkpoint gave NaN, for each metric that others have."""
    failures = [vars(found) | found.details for found in training.diverged(database, wanted)]
    for suite in filter(None, (suites.read(database.folder, name) for name in wanted.tasks)):
        of_members = dataclasses.replace(wanted, tasks=[member.task for member in suite.members], variants=())
        found = {series.subject(vars(one)): vars(one) | one.details for one in training.diverged(database, of_members)}
        variant = next((row["variant"] for row in beside if row["task"] == suite.name), suite.name)
        failures += [] if suite.is_group else [one | {"task": suite.name, "variant": variant} for one in found.values()]
    if not failures:
        return []
    measures = series.grouped({series.measure(row): row for row in beside}.values(), lambda row: row["variant"])
    blank = dict.fromkeys((*queries.SCORE_COLUMNS, "run")) | {"fingerprints": 1, "main": True, "diverged": True}
    rows = [
        blank | failure | {"id": -place} | {name: other[name] for name in _OF_MEASURE if name in other}
        for place, failure in enumerate(failures, 1)
        for other in measures.get(failure["variant"], [{"metric": "score", "filter": "none"}])
    ]
    for row in rows:
        row |= {name: row["options"].get(name) for name in ("limit", "length")}
    return complete(database, rows, wanted.tokens_per_step)


def divergence_notices(rows: Sequence[Row]) -> list[str]:
    """Takes rows of `diverged`."""
    names = list(dict.fromkeys(map(series.checkpoint_name, rows)))
    return [f"diverged, with NaN for outputs and so no score: {listed(names)}."] if names else []


def unmatched(wanted: Filter, rows: Sequence[Row]) -> list[str]:
    """Returns a notice of each name that matches none of these rows, and so may be misspelt."""
    notices = []
    for field, patterns in (("model", wanted.models), ("task", wanted.tasks), ("metric", wanted.metrics)):
        names = {row[field] for row in rows}
        names |= {OWN_METRICS[False]} if OWN_METRICS[True] in names else set()
        if absent := [pattern for pattern in patterns if not any(_matches(name, [pattern]) for name in names)]:
            notices.append(f"no score here has the {field} {listed(absent)}. `evalsweep scores --long` lists them all.")
    return notices if rows else []


def in_order(rows: Iterable[Row]) -> list[Row]:
    def place(row: Row) -> tuple[object, ...]:
        return row["model"], row["step"] is None, row["step"] or 0, row["checkpoint"], row["task"], row["id"]

    return sorted(rows, key=place)


class _Reader:
    def __init__(self, database: Database, wanted: Filter, notice: Notice) -> None:
        self._database = database
        self._wanted = wanted
        self._notice = notice
        self._smooth = smooth.SmoothReader(database, notice)
        self._averager = Averager(database, self._smooth, wanted.variants, notice)

    def read(self, named: Sequence[Suite], *, main: bool) -> list[Row]:
        wanted = self._wanted
        groups = _groups_of(suite for suite in named if suite.is_group)
        for name in set(wanted.tasks) - {suite.name for suite in named}:
            if not set(name) & set("*?[") and not queries.has_task(self._database, name):
                from evalsweep.orchestrator.history.suites import harness_group

                groups |= {name: averaging} if (averaging := harness_group(name)) else {}
        rows = self._scores(wanted, groups, main=main, says_lacking=True)
        averages = [row for suite in named if not suite.is_group for row in self._of_suite(suite)]
        return in_order([*rows, *averages]) if averages else rows

    def _scores(
        self, wanted: Filter, groups: Mapping[str, Averaging], *, main: bool, says_lacking: bool = False
    ) -> list[Row]:
        rows = self._with_groups(wanted, groups, main=main)
        if not (names := smooth.named(wanted.metrics)):
            return rows
        results = self._with_groups(dataclasses.replace(wanted, metrics=(), filters=()), groups, main=True)
        smoothed = [row for row in self._smooth.rows(results, names) if _matches(row["filter"], wanted.filters)]
        lacking = {row["task"] for row in results if not series.is_speed(row)} - {
            row["task"] for row in rows + smoothed
        }
        if lacking and says_lacking:
            self._notice(
                f"{names[0]} needs stored choices with a known right one, which these lack: {listed(sorted(lacking))}."
            )
        return in_order([*rows, *smoothed])

    def _with_groups(self, wanted: Filter, groups: Mapping[str, Averaging], *, main: bool) -> list[Row]:
        """Adds the averages of these groups, for the subjects that have none stored."""
        rows = queries.scores(self._database, wanted, main=main)
        for name, averaging in groups.items():
            any_score = dataclasses.replace(wanted, metrics=(), filters=(), superseded=False)
            stored = queries.scores(self._database, dataclasses.replace(any_score, tasks=[name]), main=True)
            have = set(map(series.subject, stored))
            of_tasks = queries.scores(
                self._database, dataclasses.replace(any_score, tasks=averaging.tasks, variants=())
            )
            averages = self._averager.group(
                name, averaging, [row for row in of_tasks if series.subject(row) not in have]
            )
            is_brief = main and not (wanted.metrics or wanted.filters)
            rows += [
                row
                for row in averages
                if _matches(row["metric"], wanted.metrics) and _matches(row["filter"], wanted.filters)
                if row["main"] or not is_brief
            ]
        return in_order(rows) if groups else rows

    def _of_suite(self, suite: Suite) -> list[Row]:
        wanted = self._wanted
        own_names = {OWN_METRICS[suite.scaled], OWN_METRICS[False]}
        asked = [pattern for pattern in wanted.metrics if pattern not in own_names]
        chosen = [member.metric or "*" for member in suite.members if member.metric or member.filter]
        of_members = dataclasses.replace(
            wanted,
            tasks=[member.task for member in suite.members],
            metrics=["*", *asked, *chosen] if asked or chosen else (),
            filters=(),
            variants=(),
            superseded=False,
        )
        rows = self._scores(of_members, _groups_of([suite]), main=True)
        is_own_wanted = any(_matches(name, wanted.metrics) for name in own_names)
        averages = self._averager.suite(suite, rows, own=is_own_wanted, metrics=asked)
        starts = tuple(wanted.variants)
        return [
            row
            for row in averages
            if not starts
            or any(one["variant"].startswith(starts) for one in (row, *(part for _, part in row["parts"])))
        ]


def _groups_of(named: Iterable[Suite]) -> dict[str, Averaging]:
    return {member.task: member.averaging for suite in named for member in suite.members if member.averaging}


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
