"""Says where the order of a run's checkpoints is not plain from their names."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from evalsweep.orchestrator.checkpoints import numbering, searching
from evalsweep.orchestrator.checkpoints.discovery import Checkpoint
from evalsweep.orchestrator.text import listed


def notices(checkpoints: Sequence[Checkpoint]) -> Iterator[str]:
    """Takes what one entry of a sweep has found, in the order of `Checkpoint.place`."""
    models: dict[str, list[str]] = defaultdict(list)
    for model, group in itertools.groupby(checkpoints, key=lambda checkpoint: checkpoint.model):
        of_model = list(group)
        if any(checkpoint.kind != "folder" for checkpoint in of_model):
            continue
        models[of_model[0].origin].append(model)
        yield from _of_model(model, of_model)
    for names in (names for names in models.values() if names[1:]):
        yield f"{listed(names)} are stages or branches of one run, and each has a curve of its own."
    if checkpoints[0].spec.every and all(checkpoint.step is None for checkpoint in checkpoints):
        yield f"--every has no effect on {checkpoints[0].spec.path}, since none of its checkpoints has a step."
    pattern = checkpoints[0].spec.step_pattern
    if pattern and all(numbering.read(found.name, pattern) == numbering.read(found.name) for found in checkpoints):
        yield f"--step-pattern '{pattern}' changes no step. It must match a whole name, such as {checkpoints[0].name}."


def _of_model(model: str, checkpoints: Sequence[Checkpoint]) -> Iterator[str]:
    stepless = [
        checkpoint.name
        for checkpoint in checkpoints
        if checkpoint.step is None and checkpoint.name not in (model, "main")
        if not searching.is_ending(checkpoint.name) or numbering.read(checkpoint.name).counts
    ]
    if stepless and checkpoints[1:]:
        has_numbers = any(character.isdigit() for name in stepless for character in name)
        pattern = numbering.suggest_pattern(stepless) or "NAME_{step}*"
        yield (
            f"{model} has no step for {listed(stepless, 3)}. Such checkpoints are on no curve, and count as the newest,"
            " in the order of their names."
            + (f"\nIf a number in the name is the step, add --step-pattern '{pattern}'." if has_numbers else "")
        )
    for one, other in itertools.pairwise(checkpoints):
        if one.step is not None and one.step == other.step:
            yield (
                f"{one.name} and {other.name} of {model} share the step {one.step}.\n"
                "To give each kind a curve, name it with a glob and --model, or use {run} in --step-pattern."
            )
            break
    stems = {numbering.read(checkpoint.name).stem for checkpoint in checkpoints if checkpoint.step is not None}
    if len({re.sub(r"[\d.]", "", stem) for stem in stems}) > 1 and not checkpoints[0].spec.step_pattern:
        yield (
            f"{model} is one curve, though its names begin differently ({listed(sorted(stems - {''}), 3)}).\n"
            "If they are of several runs, name each with a glob and --model, or use {run} in --step-pattern."
        )
    if units := {checkpoint.unit for checkpoint in checkpoints if checkpoint.step is not None} - {"steps"}:
        yield f"{model} is numbered by {min(units)}, so its steps count those."
