"""Leaves out the checkpoints whose names clash, so that a watch can go on with the others."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from evalsweep.orchestrator.checkpoints.discovery import Checkpoint, check_names
from evalsweep.tasks.errors import InputError


class NameClash(InputError):
    """Two sources would have one name, under which their scores would mix."""


def settle_clashes(
    checkpoints: Sequence[Checkpoint], earlier: Sequence[Checkpoint]
) -> tuple[list[Checkpoint], list[NameClash]]:
    """Returns the checkpoints that keep their names, and an error for each contested name.

    Such a name stays with the source that had it among the `earlier` checkpoints. If none had it, none gets it.
    """
    # Two training runs may be one model only where the user has given that name to both.
    unnamed = {checkpoint.model for checkpoint in checkpoints if not checkpoint.spec.model}

    def model_and_run(checkpoint: Checkpoint) -> tuple[Hashable, str]:
        return checkpoint.model, checkpoint.origin if checkpoint.model in unnamed else ""

    def name_and_path(checkpoint: Checkpoint) -> tuple[Hashable, str]:
        return (checkpoint.model, checkpoint.name), checkpoint.path

    kept, of_models = _settle(checkpoints, earlier, model_and_run)
    kept, of_checkpoints = _settle(kept, earlier, name_and_path)
    return kept, of_models + of_checkpoints


def _settle(
    checkpoints: Sequence[Checkpoint],
    earlier: Sequence[Checkpoint],
    claim: Callable[[Checkpoint], tuple[Hashable, str]],
) -> tuple[list[Checkpoint], list[NameClash]]:
    """`claim` returns the name that a checkpoint wants, and the source that wants it."""
    claimants: dict[Hashable, dict[str, Checkpoint]] = defaultdict(dict)
    for checkpoint in checkpoints:
        name, source = claim(checkpoint)
        claimants[name][source] = checkpoint
    granted = set(map(claim, earlier))
    clashes = []
    for name, by_source in claimants.items():
        if len(by_source) == 1:
            granted.update((name, source) for source in by_source)
        # In a fixed order, so that a clash has the same words for as long as it lasts, and is told once.
        sources = sorted(by_source)
        try:
            check_names([by_source[source] for source in sources])
        except InputError as error:
            holder = next((source for source in sources if (name, source) in granted), "Neither")
            clashes.append(NameClash(f"{error.cause} {holder} keeps the name.", error.remedy))
    return [checkpoint for checkpoint in checkpoints if claim(checkpoint) in granted], clashes
