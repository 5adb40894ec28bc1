"""The staged and converted copies of checkpoints that runs have made."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import delete, insert, select

from evalsweep.orchestrator.store import runs
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.named import NamedCheckpoint
from evalsweep.orchestrator.store.schema import copies


class Copy(NamedTuple):
    folder: str
    model: str
    checkpoint: str
    step: int | None
    path: str
    """Of the original."""
    origin: str
    run_id: int | None
    """The run that staged it. None for a converted copy."""
    wanted: Sequence[Sequence[str]]
    """The engine key and task hash of each result that it was staged for."""


def add(
    database: Database, folder: str, original: NamedCheckpoint, run: int | None, wanted: Sequence[Sequence[str]] = ()
) -> None:
    row = Copy(folder, original.model, original.name, original.step, original.path, original.origin, run, wanted)
    with database.write() as connection:
        connection.execute(insert(copies).prefix_with("OR REPLACE"), row._asdict())


def remove(database: Database, folder: str) -> None:
    with database.write() as connection:
        connection.execute(delete(copies).where(copies.c.folder == folder))


def unclaimed(database: Database) -> list[Copy]:
    """Those that no living run has staged, oldest first."""
    with database.read() as connection:
        found = [Copy(*row) for row in connection.execute(select(copies))]
    living = runs.living(database) if found else set()
    return [copy for copy in found if copy.run_id not in living]
