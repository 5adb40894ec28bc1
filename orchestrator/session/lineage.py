"""Remembers which checkpoints belong to a model's present training, since a folder is often trained into again.

The store keeps the scores of the earlier training under the same name. They must not stop this one, or be its best.
"""

from evalsweep.orchestrator.checkpoints.discovery import Checkpoint
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.memory import Memory


def read(database: Database, model: str) -> dict[str, int | None]:
    """Returns the step of each such checkpoint, by its path."""
    return dict(Memory(database).recall(_key(model)) or {})


def _key(model: str) -> list[str]:
    return ["lineage", model]


class Lineage:
    def __init__(self, start_step: int | None) -> None:
        """What was submitted before, and lies beyond `start_step`, is of a training that has been given up."""
        self._start_step = start_step
        self._steps: dict[str, dict[str, int | None]] = {}

    def of(self, database: Database, model: str) -> dict[str, int | None]:
        if model not in self._steps:
            last, known = self._start_step, read(database, model)
            self._steps[model] = {path: step for path, step in known.items() if last is None or 0 < (step or 0) <= last}
            Memory(database).remember(_key(model), self._steps[model])
        return self._steps[model]

    def add(self, database: Database, checkpoint: Checkpoint) -> None:
        (steps := self.of(database, checkpoint.model))[checkpoint.path] = checkpoint.step
        Memory(database).remember(_key(checkpoint.model), steps)
