"""The tasks and checkpoints that a sweep names, found without reading a model or a dataset."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from evalsweep.orchestrator.checkpoints.discovery import (
    Checkpoint,
    NothingThere,
    check_names,
    discover,
    hub_reference,
    is_pattern,
)
from evalsweep.orchestrator.checkpoints.picking import Picker, by_halves
from evalsweep.orchestrator.plan.engine_choice import Arguments, split_arguments
from evalsweep.orchestrator.sweep.spec import (
    CheckpointSpec,
    Sweep,
    TaskSpec,
    checkpoint_entries,
    file_options,
    task_lengths,
)
from evalsweep.tasks.catalog import Catalog, check_supported
from evalsweep.tasks.definitions import Group, Task, leaves
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.harness.lengths import at_lengths, takes_lengths


class Candidate(NamedTuple):
    checkpoint: Checkpoint
    arguments: Arguments
    settings: str
    """Tells apart the entries of a sweep that name one checkpoint twice."""
    turn: int = 0
    """Its place in the order in which its model's checkpoints are evaluated."""


class Entry:
    """One entry of the sweep's checkpoints."""

    def __init__(self, spec: CheckpointSpec) -> None:
        self.spec = spec
        self.arguments = split_arguments(spec)
        self._settings = spec.model_dump_json(exclude={"path", "every", "last", "steps"})
        self._picker = Picker()
        self.has_found = False

    @property
    def is_hub_pattern(self) -> bool:
        return (reference := hub_reference(self.spec.path)) is not None and is_pattern(reference[1])

    def find(self, kept: Sequence[Checkpoint]) -> Iterator[Candidate]:
        """`kept` are those that are gone but for a copy of ours."""
        try:
            found = discover(self.spec)
        except NothingThere:
            if not kept:
                raise
            found = []
        if kept:
            found = list({(own.model, own.name): own for own in (*found, *kept)}.values())
            found.sort(key=Checkpoint.place)
        if not (picked := self._picker.pick(found)):
            steps = [own.step for own in found if own.step is not None]
            has = (
                f"has the steps {min(steps)} to {max(steps)}" if steps else "has no checkpoint with a step in its name"
            )
            raise NothingThere(f"{self.spec.path} {has}, and none is picked.", "Change --steps or --every.")
        for _, own in itertools.groupby(picked, key=lambda checkpoint: checkpoint.model):
            for turn, checkpoint in enumerate(by_halves(list(own))):
                yield Candidate(checkpoint, self.arguments, self._settings, turn)


class Selection:
    def __init__(self, sweep: Sweep) -> None:
        catalog = Catalog(sweep.include_path)
        named = [(spec, own) for spec in sweep.tasks for own in catalog.resolve(spec.name, file_options(sweep, spec))]
        self.notices = catalog.notices
        self.leaves = [task for _, found in named for task in leaves(found)]
        for task in self.leaves:
            check_supported(task, allow_code_execution=sweep.allow_code_execution)
        self.entries = [Entry(spec) for spec in checkpoint_entries(sweep)]
        if any(own.spec.lengths for own in self.entries) and not any(map(takes_lengths, self.leaves)):
            raise InputError("--lengths is for RULER's tasks, and there is none.", "Add one, or leave it out.")
        self._tasks = {
            entry.lengths: [
                (spec, own) for spec, found in named for own in at_lengths(found, task_lengths(entry, spec))
            ]
            for entry in {own.spec.lengths: own.spec for own in self.entries}.values()
        }
        every = (task for own in self._tasks.values() for _, found in own for task in leaves(found))
        self.definitions = {id(task): task.digest() for task in every}

    def tasks(self, checkpoint: CheckpointSpec) -> list[tuple[TaskSpec, Task | Group]]:
        return self._tasks[checkpoint.lengths]

    def find(
        self, kept: Callable[[CheckpointSpec], Sequence[Checkpoint]], failed: Callable[[InputError], None]
    ) -> list[Candidate]:
        candidates: list[Candidate] = []
        for entry in self.entries:
            try:
                candidates += entry.find(kept(entry.spec))
                entry.has_found = True
            except InputError as error:
                if not (entry.has_found and isinstance(error, NothingThere)):
                    failed(error)
        return distinct(candidates)


def distinct(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Without those that two entries name alike. Raises `InputError` if two sources would share a name."""
    check_names([own.checkpoint for own in candidates])
    return list({(own.checkpoint.path, own.checkpoint.model, own.settings): own for own in candidates}.values())
