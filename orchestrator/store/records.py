"""Keeps a record of all that the database holds of a result in a file, so that the database can be rebuilt.

A computed result's is the footer of its sealed file. A group's or a copied checkpoint's is a JSON file beside those.
"""

import json
import uuid
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.durable import durably
from evalsweep.orchestrator.store import parquet
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.scores import Score

FOOTER = "evalsweep"


@dataclass(frozen=True, slots=True)
class Record:
    name: str
    """It is the path of its file, within the store."""
    result: dict[str, Any]
    """It holds the result's names, keys and counts."""
    files: dict[str, str]
    """The fingerprint was made from these."""
    engine: dict[str, Any]
    """The engine key was made from this."""
    task: dict[str, Any]
    """It holds the definition, data, shards and members behind the task hash."""
    scores: list[Score]
    sealed: str | None
    """This file has its responses."""

    def as_json(self) -> str:
        return json.dumps(asdict(self))

    def rekeyed(self, task_hash: str, variant: str, **task: Any) -> "Record":
        return replace(self, result=self.result | {"task_hash": task_hash, "variant": variant}, task=self.task | task)

    def named_as(self, row: Any) -> "Record":
        """Returns it with the names of its row in the database, which may have changed since the file was written."""
        names = {name: getattr(row, name) for name in ("model", "checkpoint", "step", "path", "fingerprint")}
        return replace(self, result=self.result | names)


def new_name(fingerprint: str, task_hash: str, suffix: str) -> str:
    return f"results/{fingerprint[:16]}/{task_hash[:16]}-{uuid.uuid4().hex[:12]}{suffix}"


def write(store: Path, record: Record) -> None:
    with durably(store / record.name) as stream:
        stream.write(record.as_json().encode())


def names(store: Path) -> list[str]:
    """Lists the records in the store's folder, whether or not the database has them."""
    files = {path.relative_to(store).as_posix() for path in store.glob("results/*/[!.]*")}
    return sorted(name for name in files if name.endswith((".parquet", ".json")) and f"{name}.void" not in files)


def void(store: Path, name: str) -> None:
    """Marks a record whose result is deleted. Its file stays for as long as another result uses its responses."""
    (store / f"{name}.void").touch()


def read(store: Path, name: str) -> Record:
    try:
        if name.endswith(".json"):
            fields = json.loads((store / name).read_bytes())
        else:
            with parquet.opened(store / name) as file:
                fields = json.loads(file.schema_arrow.metadata[FOOTER.encode()])
        return Record(**fields | {"scores": [Score(**score) for score in fields["scores"]]})
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{store / name} is missing or damaged.", "Restore the file.") from None
