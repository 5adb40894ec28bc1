"""Records the staged and converted copies of checkpoints that runs have made."""

from collections.abc import Sequence
from typing import NamedTuple

from evalsweep.orchestrator.store import runs
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.named import NamedCheckpoint


class Copy(NamedTuple):
    folder: str
    model: str
    checkpoint: str
    step: int | None
    path: str
    """It is the original's path."""
    origin: str
    run_id: int | None
    """This run staged it. A converted copy has none."""
    wanted: Sequence[Sequence[str]]
    """It was staged for the results with these engine keys and task hashes."""


def add(
    database: Database, folder: str, original: NamedCheckpoint, run: int | None, wanted: Sequence[Sequence[str]] = ()
) -> None:
    row = Copy(folder, original.model, original.name, original.step, original.path, original.origin, run, wanted)
    database.insert("copies", [row._asdict()], "REPLACE")


def remove(database: Database, folder: str) -> None:
    database.change("DELETE FROM copies WHERE folder = :folder", {"folder": folder})


def unclaimed(database: Database) -> list[Copy]:
    """Returns the copies that no living run has staged, oldest first."""
    stored = [Copy(**vars(row)) for row in database.objects("SELECT * FROM copies", from_json=["wanted"])]
    living = runs.living(database) if stored else set()
    return [copy for copy in stored if copy.run_id not in living]
