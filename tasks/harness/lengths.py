"""Gives a RULER task one definition per context length, so that each length is a result of its own."""

from collections.abc import Sequence

from evalsweep.tasks.definitions import Function, Group, Task, leaves
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.harness.index import harness_folder

_DEFAULT = (4096,)


def takes_lengths(found: Task | Group) -> bool:
    if isinstance(found, Group):
        return any(map(takes_lengths, found.members))
    maker = found.config.get("custom_dataset")
    return isinstance(maker, Function) and maker.folder.name == "ruler" and _is_harness(maker)


def _is_harness(maker: Function) -> bool:
    return maker.folder.resolve().parent == harness_folder().resolve()


def length_of(task: Task) -> int | None:
    """Of a task that `at_lengths` made."""
    return int(task.setting("max_seq_lengths")[0]) if takes_lengths(task) else None


def at_lengths(found: Task | Group, lengths: Sequence[int] | None) -> list[Task | Group]:
    if not takes_lengths(found):
        return [found]
    first = next(filter(takes_lengths, leaves(found)))
    own = lengths or first.setting("max_seq_lengths") or _DEFAULT
    if not isinstance(own, list | tuple) or not all(type(length) is int for length in own):
        raise InputError(f"{first.name} has a faulty max_seq_lengths.", "Write it as a list of numbers of tokens.")
    return [_at(found, length) for length in own]


def _at(found: Task | Group, length: int) -> Task | Group:
    if not takes_lengths(found):
        return found
    if isinstance(found, Group):
        renamed = [own | {"metric": str(length)} if str(own["metric"]).isdigit() else own for own in found.aggregation]
        aggregation = list({own["metric"]: own for own in renamed}.values())
        return Group(found.name, tuple(_at(member, length) for member in found.members), aggregation)
    settings = {
        "metadata": dict(found.config.get("metadata") or {}) | {"max_seq_lengths": [length]},
        "metric_list": [{"metric": str(length), "aggregation": "mean", "higher_is_better": True}],
        # Each example would be as long as the sample.
        "num_fewshot": 0,
    }
    return Task(found.name, found.config | settings, found.folder)
