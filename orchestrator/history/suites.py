"""Turns what the user says of a suite into its definition, and refuses what could give no score."""

import fnmatch
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.history import smooth
from evalsweep.orchestrator.store import queries, suites
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.queries import Row
from evalsweep.orchestrator.store.suites import Averaging, Member, Suite
from evalsweep.orchestrator.text import listed
from evalsweep.tasks.catalog import Catalog
from evalsweep.tasks.definitions import Group, Task
from evalsweep.tasks.errors import InputError

COLUMNS: dict[str, type] = {"suite": str, "task": str, "weight": float, "metric": str, "filter": str}
COLUMNS |= {"scaled": bool, "chance": float}


def averaging_of(group: Task | Group) -> Averaging | None:
    """Returns None unless it is a group with an average that needs no code."""
    if not isinstance(group, Group) or not group.aggregation:
        return None
    metrics = []
    for entry in group.aggregation:
        if entry.get("aggregation", "mean") != "mean":
            return None
        filters = entry.get("filter_list") or []
        settings = {"metric": entry.get("metric", "acc"), "weight_by_size": bool(entry.get("weight_by_size", True))}
        metrics.append(settings | {"filters": [filters] if isinstance(filters, str) else filters})
    return Averaging([task.name for task in group.tasks()], metrics, group.digest())


def harness_group(name: str) -> Averaging | None:
    """Returns how lm-eval's group of this name is averaged, if it has such a group."""
    catalog = Catalog()
    entry = catalog.entries.get(name)
    return averaging_of(catalog.resolve(name)[0]) if entry and entry.kind == "group" else None


def define(
    database: Database,
    name: str,
    tasks: Sequence[str],
    settings: Mapping[str, Sequence[str]],
    include_path: Sequence[Path],
    notice: Callable[[str], None],
    *,
    scaled: bool,
) -> Suite:
    """`settings` has the words of each of --weight, --metric, --filter and --chance, such as `mmlu=2`."""
    if not suites.NAME.fullmatch(name):
        raise InputError(f"a suite cannot be named '{name}'.", "Use letters, digits, and any of _ . + -")
    stored, catalog = queries.metrics_by_task(database), Catalog(include_path)
    members: dict[str, Averaging | None] = {}
    for task in tasks:
        if task != name and (stored_suite := suites.read(database.folder, task)) and not stored_suite.is_group:
            raise InputError(f"{task} is a suite, and a suite holds only tasks and groups.", "Name its tasks.")
        members |= _members(task, stored, catalog)
    is_group = list(members) == [name] and members[name]
    if is_group and (scaled or any(settings.values())):
        raise InputError(f"{name} is averaged as its group says.", "To do that otherwise, give the suite another name.")
    is_taken = name in catalog.entries and catalog.entries[name].kind != "tag"
    if not is_group and (name in stored or name in members or is_taken):
        raise InputError(f"{name} is a task's name.", "Give the suite another.")
    for group, averaging in members.items():
        for other, inner in members.items() if averaging else ():
            if averaging and other != group and set(inner.tasks if inner else [other]) & set(averaging.tasks):
                raise InputError(f"{other} and {group} share a task, which would count twice.", "Leave one out.")
    given = {flag: _by_task(flag, words, list(members)) for flag, words in settings.items()}
    if given["chance"] and not scaled:
        raise InputError("--chance is for a suite that is scaled.", "Add --scale.")
    suite = Suite(name, [_member(task, averaging, given) for task, averaging in members.items()], scaled)
    for member in suite.members:
        _check_metric(member, stored.get(member.task))
    if absent := [task for task, averaging in members.items() if task not in stored and not averaging]:
        notice(f"no checkpoint has {listed(absent)} yet.")
    return suite


def rows(suite: Suite) -> list[Row]:
    return [
        {"suite": suite.name, "task": member.task, "weight": member.weight, "metric": member.metric}
        | {"filter": member.filter, "scaled": suite.scaled, "chance": member.chance}
        for member in suite.members
    ]


def _members(name: str, stored: Mapping[str, Any], catalog: Catalog) -> dict[str, Averaging | None]:
    """A pattern stands for the stored tasks that it matches, and a tag or a group with no average for its tasks."""
    if name not in catalog.entries and (matches := [name] if name in stored else sorted(fnmatch.filter(stored, name))):
        return dict.fromkeys(matches)
    members: dict[str, Averaging | None] = {}
    try:
        definitions = catalog.resolve(name)
    except InputError:
        if name not in stored:
            raise
        return {name: None}
    for definition in definitions:
        if (averaging := averaging_of(definition)) or isinstance(definition, Task) or definition.name in stored:
            members[definition.name] = averaging
        else:
            members |= dict.fromkeys(task.name for task in definition.tasks())
    return members


def _by_task(flag: str, words: Sequence[str], tasks: Sequence[str]) -> dict[str, str]:
    """A value without a task is for all, and a later word replaces an earlier one."""
    values: dict[str, str] = {}
    for word in words:
        pattern, _, value = word.rpartition("=")
        if not (matches := [pattern] if pattern in tasks else fnmatch.filter(tasks, pattern or "*")):
            raise InputError(f"--{flag} names {pattern}, which is not in the suite.", f"It has {listed(tasks)}.")
        values |= dict.fromkeys(matches, value)
    return values


def _member(task: str, averaging: Averaging | None, given: Mapping[str, Mapping[str, str]]) -> Member:
    def number(flag: str, is_allowed: Callable[[float], bool], remedy: str) -> float | None:
        try:
            if (text := given[flag].get(task)) is None or is_allowed(float(text)):
                return None if text is None else float(text)
        except ValueError:
            pass
        raise InputError(f"the --{flag} of {task} cannot be '{text}'.", f"Give {remedy}, as in --{flag} {task}=0.5")

    weight = number("weight", lambda value: 1e-9 <= value <= 1e9, "a number from 1e-9 to 1e9")
    chance = number("chance", lambda value: 0 <= value < 1, "a share from 0 to below 1")
    return Member(task, weight or 1, given["metric"].get(task), given["filter"].get(task), chance, averaging)


def _check_metric(member: Member, stored: Sequence[tuple[str, str]] | None) -> None:
    fits = (member.metric in (None, metric) and member.filter in (None, name) for metric, name in stored or ())
    if stored and member.metric not in smooth.METRICS and not any(fits):
        wanted = ", ".join(filter(None, [member.metric, member.filter]))
        had = [metric if name == "none" else f"{metric} ({name})" for metric, name in stored]
        raise InputError(f"{member.task} has no score by {wanted}.", f"It has {listed(had, 8)}.")
