"""Keeps stored results on their run's curve when their checkpoints are now given other names or steps.

That happens when the user adds `--step-pattern`, and to the names in which version 0.1 found no step or stage.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from evalsweep.orchestrator.checkpoints import locations
from evalsweep.orchestrator.checkpoints.discovery import Checkpoint
from evalsweep.orchestrator.checkpoints.naming import Namer, on_disk_or
from evalsweep.orchestrator.store import renames, results
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.results import Place
from evalsweep.orchestrator.text import label


def follow(database: Database, checkpoints: Sequence[Checkpoint], notice: Callable[[str], None]) -> None:
    """Moves the results of these checkpoints, and those of the others of their runs, which may be deleted by now."""
    by_run: dict[str, list[Checkpoint]] = defaultdict(list)
    for checkpoint in checkpoints:
        if checkpoint.kind == "folder":
            by_run[checkpoint.origin].append(checkpoint)
    moves = [move for origin, of_run in by_run.items() for move in _moves(results.places(database, origin), of_run)]
    # A deleted checkpoint is named from its path alone, which knows nothing of `evalsweep rename`.
    given = renames.read(database.folder)
    moves = [(old, Place(*renames.applied(given, new.model, new.checkpoint, new.path), *new[2:])) for old, new in moves]
    moves = [(old, new) for old, new in moves if old != new]
    for old, new in moves:
        results.move(database, old, new)
    if moves:
        before, after = (label(*place[:3]) for place in moves[0])
        notice(
            f"the stored results of {len(moves)} checkpoint(s) have joined their run's curve: {before} is now {after}."
        )


def _moves(stored: Sequence[Place], checkpoints: Sequence[Checkpoint]) -> Iterator[tuple[Place, Place]]:
    spec, origin = checkpoints[0].spec, checkpoints[0].origin
    namer = Namer(spec.step_pattern, on_disk_or(place.path for place in stored))
    swept: dict[str, list[Place]] = defaultdict(list)
    for checkpoint in checkpoints:
        swept[checkpoint.path].append(Place(checkpoint.model, checkpoint.name, checkpoint.step, checkpoint.path))
    for old in stored:
        if old in swept.get(old.path, ()):
            continue
        new = swept[old.path][0] if old.path in swept else _named_today(old, namer, origin, spec.model)
        if new is None or new == old or new.step is None or new.model == new.checkpoint:
            continue
        # Results that the user gave another name keep it.
        names = [spec.model] if spec.model else [origin, *Path(old.path).parts]
        # Without its folder, or the pattern that gave it, a step that is stored is better than any that we could read.
        may_change_step = old.step in (None, new.step) or spec.step_pattern
        if old.model in (new.model, *names) and may_change_step:
            yield old, new


def _named_today(old: Place, namer: Namer, origin: str, model: str | None) -> Place | None:
    if locations.is_located(old.path):
        names = namer.folder(locations.parse(old.path), locations.parse(origin))
    else:
        repo, _, revision = old.path.partition("@")
        names = namer.revision(repo, revision)
    if names.origin != origin or Path(old.path).suffix in (".gguf", ".irpa") or (model and names.branch):
        return None
    return Place(model or names.model, names.name, names.step, old.path)
