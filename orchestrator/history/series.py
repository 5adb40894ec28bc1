"""Sorts scores into series, whose points may be joined, and names each so that unlike ones are told apart."""

import fnmatch
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from operator import itemgetter
from typing import TypeVar

from evalsweep.orchestrator.store.queries import Row
from evalsweep.orchestrator.text import budget, describe_options, is_numbered, label

K = TypeVar("K", bound=Hashable)

subject = itemgetter("model", "engine_key", "checkpoint")
"""A subject is what a score was measured on: one checkpoint on one engine key."""
line = itemgetter("model", "engine_key")
"""A line is the subjects that one curve may join."""


def measure(row: Row) -> tuple[str, str, str, str, str | None]:
    """A measure is what was measured. A series is one measure of one model on one engine key."""
    return row["task"], row["variant"], row["metric"], row["filter"], row.get("category")


def grouped(rows: Iterable[Row], key: Callable[[Row], K]) -> dict[K, list[Row]]:
    groups: dict[K, list[Row]] = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return dict(groups)


def by_measure(rows: Iterable[Row]) -> list[list[Row]]:
    """Groups the rows by measure, in the order of their tasks, and RULER's in that of their lengths."""
    return sorted(grouped(rows, measure).values(), key=lambda scores: (scores[0]["task"], scores[0]["length"] or 0))


def by_subject(rows: Iterable[Row], names: "Names") -> list[list[Row]]:
    """Groups the rows by subject. A model's points on one engine stay together, in the order of their steps."""
    return sorted(grouped(rows, subject).values(), key=lambda scores: (scores[0]["model"], names.engine(scores[0])))


def leading(rows: Iterable[Row], metrics: Sequence[str] = ()) -> list[Row]:
    """Picks one score of each result: of the first of these metrics that it has, and the main one among several."""

    def rank(row: Row) -> tuple[int, bool]:
        matches = (place for place, pattern in enumerate(metrics) if fnmatch.fnmatchcase(row["metric"], pattern))
        return next(matches, len(metrics)), not row["main"]

    return [min(scores, key=rank) for _, scores in itertools.groupby(rows, itemgetter("id"))]


def top_level(rows: Sequence[Row], named: Collection[str] = (), all_scores: Iterable[Row] = ()) -> list[Row]:
    """Drops the tasks and groups that another group among these averages, unless they are named.

    Given `all_scores` of these results, a task that lacks its group's metric is known to be no part of that average.
    """
    groups = {
        key: [(set(group["members"]), group["metric"]) for group in group_rows]
        for key, group_rows in grouped((row for row in rows if row["members"]), subject).items()
    }
    metrics = {key: {row["metric"] for row in scores} for key, scores in grouped(all_scores, itemgetter("id")).items()}

    def is_covered(row: Row) -> bool:
        averaged = (tasks for tasks, name in groups.get(subject(row), ()) if name in metrics.get(row["id"], [name]))
        return any(set(row["members"]) < tasks if row["members"] else row["task_hash"] in tasks for tasks in averaged)

    return [row for row in rows if row["task"] in named or not is_covered(row)]


def top_measures(rows: Sequence[Row], named: Collection[str] = ()) -> list[Row]:
    """Drops a task only if groups stand for it on every checkpoint, so that no column or curve has gaps."""
    shown = {(row["task"], row["variant"]) for row in top_level(rows, named)}
    return [row for row in rows if (row["task"], row["variant"]) in shown]


def on_curves(rows: Iterable[Row], axis: str) -> list[Row]:
    """Returns the scores that have a value and a place, in order. A final save yields to a checkpoint at its place."""
    placed = [row for row in rows if row[axis] is not None and row["value"] is not None]
    placed.sort(key=lambda row: (row[axis], has_number(row), row["id"]))
    return list({(line(row), measure(row), row[axis]): row for row in placed}.values())


def has_number(row: Row) -> bool:
    return is_numbered(row["model"], row["checkpoint"], row["step"])


def is_speed(row: Row) -> bool:
    return "speed" in row["options"]


def sign(row: Row) -> int:
    """Returns 1 where a higher value is better, and -1 where a lower one is."""
    return -1 if row["higher_is_better"] is False else 1


def checkpoint_name(row: Row) -> str:
    return label(row["model"], row["checkpoint"], row["step"])


def metric_name(row: Row) -> str:
    """Names the metric and its filter. RULER's metric is its length, which the options show already."""
    name = "score" if row["metric"] == str(row["options"].get("length")) else str(row["metric"])
    return name if row["filter"] == "none" else f"{name}, {row['filter']}"


def engine_name(row: Row) -> str:
    label = row["label"] != row["model"] and row["label"]
    return " ".join(filter(None, (row["source"] and "imported", row["engine"], label and str(label), row["dtype"])))


def caveats(row: Row) -> list[str]:
    """Lists what sets one score apart from the others of its series."""
    notes = [
        row["window"] and f"window {row['window']}",
        row["truncated"] and f"{row['truncated']} truncated",
        row["capped"] and f"{row['capped']} capped",
        row.get("unparsed_calls") and f"{row['unparsed_calls']} unparsed call(s)",
        row["fingerprints"] > 1 and not row["source"] and f"files changed ({row['fingerprint'][:6]})",
        row["by_label"] and "weights known by label",
        row["superseded"] and "superseded",
    ]
    return [note for note in notes if note]


class Names:
    """Says as much of a row's variant and engine as tells it from the other rows."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._options: dict[str, str] = {}
        chosen: dict[str, set[str]] = defaultdict(set)
        for row in rows:
            chosen[row["task"]].update(row.get("chosen", ()))
        for task, variants in grouped({row["variant"]: row for row in rows}.values(), itemgetter("task")).items():
            self._options |= _described(variants, chosen[task])
        self._engines: dict[str, str] = {}
        engines = {row["engine_key"]: row for row in rows}
        for name, alike in grouped(engines.values(), engine_name).items():
            for row in alike:
                shown = name if len(engines) > 1 or row["source"] else ""
                self._engines[row["engine_key"]] = f"{name} #{row['engine_key'][:6]}" if len(alike) > 1 else shown

    def knows(self, row: Row) -> bool:
        return row["engine_key"] in self._engines

    def options(self, row: Row) -> str:
        return self._options[row["variant"]]

    def engine(self, row: Row) -> str:
        return self._engines[row["engine_key"]]

    def task(self, row: Row) -> str:
        return _qualified(row["task"], self.options(row))

    def subject(self, row: Row) -> str:
        return _qualified(checkpoint_name(row), self.engine(row))

    def line(self, row: Row) -> str:
        return _qualified(row["model"], self.engine(row))


def _described(variants: Sequence[Row], chosen: Collection[str]) -> dict[str, str]:
    """Describes one task's variants. The shots and the budget are given if they differ, or were `chosen`."""
    values = {
        "fewshot": {row["options"].get("fewshot") for row in variants},
        "budget": {budget(row["options"]) for row in variants},
    }
    also = [name for name in values if name in chosen or len(values[name]) > 1]
    texts = {}
    for text, alike in grouped(variants, lambda row: describe_options(row["options"], also)).items():
        for row in alike:
            distinction = row["options"]["speed"]["hardware"] if is_speed(row) else f"variant {row['variant'][:6]}"
            texts[row["variant"]] = ", ".join(filter(None, [text, distinction if len(alike) > 1 else ""]))
    return texts


def _qualified(name: str, note: str) -> str:
    return f"{name} ({note})" if note else name
