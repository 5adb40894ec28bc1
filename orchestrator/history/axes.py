"""Places checkpoints by the tokens and the FLOPs that their training has taken."""

from collections.abc import Collection, Sequence
from typing import Literal, cast, get_args

from evalsweep.orchestrator.store import training
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.queries import Row
from evalsweep.tasks.errors import InputError

Axis = Literal["step", "tokens", "flops"]
NAMES = {"step": "step", "tokens": "tokens", "flops": "FLOPs"}

_FLOPS_PER_PARAMETER = 6
"""A token costs about this many in training, forwards and backwards."""


class Axes:
    def __init__(self, database: Database, models: Collection[str], tokens_per_step: int | None = None) -> None:
        """A `tokens_per_step` stands in for what the store knows, for every model."""
        self._positions = training.positions(database, models)
        self._per_step = (
            dict.fromkeys(models, tokens_per_step) if tokens_per_step else training.tokens_per_step(database)
        )
        # A checkpoint that was deleted before its size was recorded has that of its run's others.
        self._parameters = {model: count for (model, _), (_, _, count) in self._positions.items()}

    def of(self, model: str, checkpoint: str, step: int | None) -> tuple[int | None, float | None]:
        """Returns the checkpoint's tokens and FLOPs."""
        tokens, flops, parameters = self._positions.get((model, checkpoint), (None, None, self._parameters.get(model)))
        named = _tokens_in(checkpoint)
        # A run whose names have only tokens is numbered by those, and not by steps.
        if (per_step := self._per_step.get(model)) and step is not None and (step != named or not step):
            tokens = step * per_step if step * per_step < 2**63 else None
        tokens = named if tokens is None else tokens
        if flops is None and tokens is not None and parameters:
            flops = float(_FLOPS_PER_PARAMETER * parameters * tokens)
        return tokens, flops


def _tokens_in(name: str) -> int | None:
    if "tok" not in name.lower():
        return None
    from evalsweep.orchestrator.checkpoints import numbering

    return numbering.read(name).count("tokens")


def named(text: str) -> Axis:
    axis = {"steps": "step", "token": "tokens"}.get(text.lower(), text.lower())
    if axis not in get_args(Axis):
        raise InputError(f"there is no axis '{text}'.", "Use step, tokens or flops.")
    return cast(Axis, axis)


def check_known(rows: Sequence[Row], axis: Axis, whose: str) -> None:
    if any(row[axis] is not None for row in rows):
        return
    if axis == "step":
        raise InputError(f"no checkpoint of {whose} has a step, so there is no curve.", "Sweep it with --step-pattern.")
    if axis == "flops" and any(row["tokens"] is not None for row in rows):
        raise InputError(
            f"the FLOPs of {whose} are not known, though its tokens are.",
            "Use tokens. For a dense model, running its sweep again records its size, and computes nothing.",
        )
    raise InputError(
        f"the {axis} of {whose} are not known.", "Give them with `evalsweep model NAME --tokens-per-step N`."
    )
