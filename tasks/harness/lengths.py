"""Gives a RULER task one definition per context length, so that each length is a result of its own."""

from collections.abc import Sequence

from evalsweep.tasks.definitions import Function, Group, Task, leaves
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.harness.index import harness_folder

_DEFAULT = (4096,)


def takes_lengths(item: Task | Group) -> bool:
    if isinstance(item, Group):
        return any(map(takes_lengths, item.members))
    maker = item.config.get("custom_dataset")
    return isinstance(maker, Function) and maker.folder.name == "ruler" and _is_harness(maker)


def _is_harness(maker: Function) -> bool:
    return maker.folder.resolve().parent == harness_folder().resolve()


def length_of(task: Task) -> int | None:
    """Returns the context length of a task that `at_lengths` made."""
    return int(task.setting("max_seq_lengths")[0]) if takes_lengths(task) else None


def at_lengths(item: Task | Group, lengths: Sequence[int] | None) -> list[Task | Group]:
    if not takes_lengths(item):
        return [item]
    first = next(filter(takes_lengths, leaves(item)))
    lengths = lengths or first.setting("max_seq_lengths") or _DEFAULT
    if not isinstance(lengths, list | tuple) or not all(type(length) is int for length in lengths):
        raise InputError(f"{first.name} has a faulty max_seq_lengths.", "Write it as a list of numbers of tokens.")
    return [_at(item, length) for length in lengths]


def _at(item: Task | Group, length: int) -> Task | Group:
    if not takes_lengths(item):
        return item
    if isinstance(item, Group):
        at_length = {"metric": str(length)}
        renamed = [entry | at_length if str(entry["metric"]).isdigit() else entry for entry in item.aggregation]
        aggregation = list({entry["metric"]: entry for entry in renamed}.values())
        return Group(item.name, tuple(_at(member, length) for member in item.members), aggregation)
    settings = {
        "metadata": dict(item.config.get("metadata") or {}) | {"max_seq_lengths": [length]},
        "metric_list": [{"metric": str(length), "aggregation": "mean", "higher_is_better": True}],
        # Each example would be as long as the sample.
        "num_fewshot": 0,
    }
    return Task(item.name, item.config | settings, item.folder)
