"""Keeps a record of all that the database holds of a result in a file, so that the database can be rebuilt.

A computed result's is the footer of its sealed file. A group's or a copied checkpoint's is a JSON file beside those.
"""

import contextlib
import json
import uuid
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.durable import durably
from evalsweep.orchestrator.store import packs, parquet
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.scores import Score

FOOTER = "evalsweep"
_SUFFIXES = (".parquet", ".json")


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
    return f"{_folder(fingerprint)}/{task_hash[:16]}-{uuid.uuid4().hex[:12]}{suffix}"


def _folder(fingerprint: str) -> str:
    return f"results/{fingerprint[:16]}"


def write(store: Path, record: Record) -> None:
    with durably(store / record.name) as stream:
        stream.write(record.as_json().encode())


def folders(store: Path) -> list[Path]:
    return list(store.glob("results/*/"))


def names(store: Path) -> list[str]:
    """Lists the records in the store's folder, whether or not the database has them."""
    # The loose ones come first, since a file that is being packed reaches its pack before it goes.
    paths = [*store.glob("results/*/[!.]*"), *packs.packed(folders(store))]
    files = {path.relative_to(store).as_posix() for path in paths}
    return sorted(name for name in files if name.endswith(_SUFFIXES) and f"{name}.void" not in files)


def pack(store: Path, fingerprint: str | None = None) -> None:
    """Packs the loose records of one checkpoint, or of all. On a full disk they simply stay loose."""
    for folder in [store / _folder(fingerprint)] if fingerprint else folders(store):
        with contextlib.suppress(InputError, OSError):
            packs.add(folder, [path for path in sorted(folder.glob("[!.]*")) if path.suffix in _SUFFIXES])


def void(store: Path, name: str) -> None:
    """Marks a record whose result is deleted. Its file stays for as long as another result uses its responses."""
    (store / f"{name}.void").touch()


def read(store: Path, name: str) -> Record:
    try:
        if name.endswith(".json"):
            with packs.open_file(store / name) as stream:
                fields = json.load(stream)
        else:
            with parquet.opened(store / name) as file:
                fields = json.loads(file.schema_arrow.metadata[FOOTER.encode()])
        return Record(**fields | {"scores": [Score(**score) for score in fields["scores"]]})
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{store / name} is missing or damaged.", "Restore the file.") from None
