"""Finds the tasks and checkpoints that a sweep names, without reading a model or a dataset."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from evalsweep.orchestrator.checkpoints import ordering
from evalsweep.orchestrator.checkpoints.discovery import (
    Checkpoint,
    NothingThere,
    check_names,
    discover,
    hub_reference,
    is_pattern,
)
from evalsweep.orchestrator.checkpoints.picking import Picker, by_halves
from evalsweep.orchestrator.plan.clashes import settle_clashes
from evalsweep.orchestrator.plan.engine_choice import Arguments, split_arguments
from evalsweep.orchestrator.plan.mirror import local_name, with_local_files
from evalsweep.orchestrator.store.renames import Rename, applied
from evalsweep.orchestrator.sweep.spec import (
    CheckpointSpec,
    Sweep,
    TaskSpec,
    baseline_entry,
    checkpoint_entries,
    dialogue_settings,
    file_options,
    judge_entry,
    none_given,
    submitted_entry,
    task_lengths,
)
from evalsweep.tasks.catalog import Catalog, check_supported
from evalsweep.tasks.definitions import Group, Task, leaves
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.harness.lengths import at_lengths, takes_lengths


class Candidate(NamedTuple):
    """This is a checkpoint that the sweep names, and whose files are yet to be checked."""

    checkpoint: Checkpoint
    arguments: Arguments
    settings: str
    """It tells apart the entries of a sweep that name one checkpoint twice."""
    turn: int = 0
    """This is its place in the order in which its model's checkpoints are evaluated."""


class Entry:
    """This is one entry of the sweep's checkpoints, which may name many."""

    def __init__(self, spec: CheckpointSpec) -> None:
        self.spec = spec
        self.arguments = split_arguments(spec)
        self._settings = spec.model_dump_json(exclude={"path", "every", "last", "steps"})
        self._picker = Picker()
        self.has_found = False

    @property
    def is_hub_pattern(self) -> bool:
        return (reference := hub_reference(self.spec.path)) is not None and is_pattern(reference[1])

    def candidate(self, checkpoint: Checkpoint, turn: int = 0) -> Candidate:
        return Candidate(checkpoint, self.arguments, self._settings, turn)

    def find(
        self, kept: Sequence[Checkpoint], known: set[str], notice: Callable[[str], None], renames: Sequence[Rename] = ()
    ) -> Iterator[Candidate]:
        """Yields the entry's checkpoints, with those in `kept`, which are gone but for a copy of ours.

        `known` has the paths of the checkpoints that have been seen, and gets those that are found.
        """
        try:
            found = [renamed(checkpoint, renames) for checkpoint in discover(self.spec, notice, known)]
            known.update(checkpoint.path for checkpoint in found)
        except NothingThere:
            if not kept:
                raise
            found = []
        if self.spec.convert and found and not any(checkpoint.distributed_format for checkpoint in found):
            notice(f"--convert has no effect on {self.spec.path}, which can be loaded as it is.")
        for text in ordering.notices(found) if found else ():
            notice(text)
        if kept:
            found = list({(checkpoint.model, checkpoint.name): checkpoint for checkpoint in (*found, *kept)}.values())
            found.sort(key=Checkpoint.place)
        if not (picked := self._picker.pick(found)):
            steps = [checkpoint.step for checkpoint in found if checkpoint.step is not None]
            has = (
                f"has the steps {min(steps)} to {max(steps)}" if steps else "has no checkpoint with a step in its name"
            )
            raise NothingThere(
                f"{self.spec.path} {has}, and none is picked.",
                "Change --steps or --every." if steps else "Give --step-pattern, or leave out --steps.",
            )
        for _, of_model in itertools.groupby(picked, key=lambda checkpoint: checkpoint.model):
            for turn, checkpoint in enumerate(by_halves(list(of_model))):
                yield self.candidate(checkpoint, turn)


class Selection:
    def __init__(self, sweep: Sweep, *, takes_submissions: bool = False) -> None:
        if not (sweep.checkpoints or takes_submissions):
            raise none_given("checkpoints")
        catalog = Catalog(sweep.include_path)
        named = [
            (spec, definition)
            for spec in sweep.tasks
            for definition in catalog.resolve(
                local_name(spec.name), file_options(sweep, spec), with_local_files(dialogue_settings(sweep, spec))
            )
        ]
        self._sweep = sweep
        self.judge = judge_entry(sweep)
        self.notices = catalog.notices
        self.leaves = [task for _, definition in named for task in leaves(definition)]
        for task in self.leaves:
            check_supported(task, allow_code_execution=sweep.allow_code_execution)
        reading = {name for spec in sweep.tasks for name, value in file_options(sweep, spec).items() if value}
        if reading and not any(task.setting("questions") for task in self.leaves):
            self.notices.append(
                f"--{min(reading).replace('columns', 'column')} has no effect: no task is a file of questions."
            )
        self.notices += _unused_dialogue_flags(sweep, self.leaves)
        self.entries = [Entry(spec) for spec in checkpoint_entries(sweep)]
        self.possible_entries = [*self.entries, *([self.submitted(".")] if takes_submissions else [])]
        """These have the settings of every checkpoint that may come."""
        if any(entry.spec.lengths for entry in self.possible_entries) and not any(map(takes_lengths, self.leaves)):
            raise InputError("--lengths is for RULER's tasks, and there is none.", "Add one, or leave it out.")
        by_lengths = {entry.spec.lengths: entry.spec for entry in self.possible_entries}
        self._tasks = {
            lengths: [
                (spec, sized)
                for spec, definition in named
                for sized in at_lengths(definition, task_lengths(checkpoint, spec))
            ]
            for lengths, checkpoint in by_lengths.items()
        }
        tasks = (task for pairs in self._tasks.values() for _, sized in pairs for task in leaves(sized))
        self.definitions = {id(task): task.digest() for task in tasks}
        self._taken: list[Checkpoint] = []
        self.known_paths: set[str] = set()
        self.renames: list[Rename] = []
        self.gone: set[str] = set()
        """These checkpoints have been deleted, and are found only for a judge to score their stored answers."""
        self.further_columns = catalog.further_columns

    def tasks(self, checkpoint: CheckpointSpec) -> list[tuple[TaskSpec, Task | Group]]:
        return self._tasks[checkpoint.lengths]

    def submitted(self, path: str) -> Entry:
        return Entry(submitted_entry(self._sweep, path))

    def baseline(self, task: TaskSpec) -> CheckpointSpec | None:
        return baseline_entry(self._sweep, task)

    def only(self, spec: CheckpointSpec) -> Candidate:
        """Returns the one checkpoint that a judge or a baseline must be."""
        try:
            first, *others = Entry(spec).find((), set(), self.notices.append)
        except NothingThere:  # It may be the folder of a run, with no final model of its own.
            first, *others = Entry(spec.model_copy(update={"nested": True})).find((), set(), self.notices.append)
        if others:
            raise InputError(
                f"{spec.path} holds {len(others) + 1:,} checkpoints.", f"Name one, such as {first.checkpoint.path}."
            )
        return first

    def find(
        self, kept: Callable[[CheckpointSpec], Sequence[Checkpoint]], *, skip_clashes: bool
    ) -> tuple[list[Candidate], list[InputError]]:
        """Returns the candidates, and an error for each entry that has none.

        A clash of names is raised, unless `skip_clashes` is set. Then it is returned as a `NameClash`.
        """
        candidates: list[Candidate] = []
        errors: list[InputError] = []
        for entry in self.entries:
            try:
                candidates += entry.find(kept(entry.spec), self.known_paths, self.notices.append, self.renames)
                entry.has_found = True
            except InputError as error:
                if not (entry.has_found and isinstance(error, NothingThere)):
                    errors.append(error)
            except OSError as error:
                errors.append(InputError(f"{entry.spec.path} cannot be read ({error}).", "Check its mount."))
        if skip_clashes:
            self._taken, clashes = settle_clashes([candidate.checkpoint for candidate in candidates], self._taken)
            taken = set(map(id, self._taken))
            candidates = [candidate for candidate in candidates if id(candidate.checkpoint) in taken]
            errors += clashes
        return distinct(candidates), errors


def _unused_dialogue_flags(sweep: Sweep, tasks: Sequence[Task]) -> Iterator[str]:
    judged = [task for task in tasks if task.config.get("judging") not in (None, "match")]
    of_inspect = [task for task in tasks if "task_args" in task.config]
    if sweep.judge and not of_inspect and all(task.config["judging"] == "labels" for task in judged):
        yield "--judge has no effect: no task is a file of open questions, or one of Inspect's."
    for name in ("rubric", "judging", "baseline", "references"):
        if getattr(sweep, name) and not judged and not any(task.is_dialogue and name == "references" for task in tasks):
            yield f"--{name} has no effect: no task is a judged file."
    if sweep.task_args and not of_inspect:
        yield "--task-arg has no effect: no task is one of Inspect's."


def renamed(checkpoint: Checkpoint, renames: Sequence[Rename]) -> Checkpoint:
    model, name = applied(renames, checkpoint.model, checkpoint.name, checkpoint.origin)
    return checkpoint if model == checkpoint.model else dataclasses.replace(checkpoint, model=model, name=name)


def distinct(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Drops the candidates that two entries name alike. Raises `InputError` if two sources would share a name."""
    check_names([candidate.checkpoint for candidate in candidates])
    unique = {
        (candidate.checkpoint.path, candidate.checkpoint.model, candidate.settings): candidate
        for candidate in candidates
    }
    return list(unique.values())
