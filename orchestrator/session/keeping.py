"""Keeps the best checkpoint so far in a folder of its own, since its scores come after the trainer has deleted it."""

import contextlib
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.checkpoints.discovery import Checkpoint
from evalsweep.tasks.errors import InputError
from evalsweep.workers.storage import addresses

RECORD = "evalsweep-best.json"
"""It says which checkpoint the folder has, and shows that the folder is ours to replace."""


def checked_folder(named: str | os.PathLike[str]) -> Path:
    addresses.refuse(named, "keep_best", "Name a folder on the checkpoints' disk.")
    folder = Path(named).expanduser().absolute()
    if not _is_ours(folder):
        raise InputError(f"{folder} has other files, which `keep_best` would replace.", "Move them, or name another.")
    return folder


def _is_ours(folder: Path) -> bool:
    return not folder.exists() or (folder.is_dir() and ((folder / RECORD).exists() or not any(folder.iterdir())))


@dataclass(frozen=True, slots=True)
class Offer:
    checkpoint: Checkpoint
    value: float
    sign: int
    """It is 1 where a higher value is better, and -1 where a lower one is."""
    measure: object
    """It says what the value is of. A kept value of anything else does not count."""

    @property
    def record(self) -> dict[str, Any]:
        return {
            "path": self.checkpoint.path,
            "step": self.checkpoint.step,
            "value": self.value,
            "measure": self.measure,
        }

    def beats(self, kept: dict[str, Any]) -> bool:
        return bool(kept["measure"] != self.measure or self.sign * (self.value - kept["value"]) > 0)


def read(folder: Path) -> dict[str, Any] | None:
    """Returns the record of the checkpoint that the folder has, if it has one."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads((folder / RECORD).read_bytes())
        return {name: record[name] for name in ("path", "step", "value", "measure")}
    return None


def replace(folder: Path, offer: Offer) -> None:
    assert offer.checkpoint.copy
    if not _is_ours(folder):
        raise FileExistsError(0, "it has other files")
    draft, old = (folder.with_name(f".{folder.name}.evalsweep-{end}") for end in ("draft", "old"))
    shutil.rmtree(draft, ignore_errors=True)
    try:
        shutil.copytree(offer.checkpoint.copy, draft, copy_function=_link_or_copy)
        (draft / RECORD).unlink(missing_ok=True)
        (draft / RECORD).write_text(json.dumps(offer.record, indent=2) + "\n")
        if folder.exists():
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)


def _link_or_copy(source: str, target: str) -> None:
    """A file that the trainer still has is copied, since it may write that again in place."""
    with contextlib.suppress(OSError):
        if Path(source).stat().st_nlink == 1:
            return os.link(source, target)
    shutil.copy2(source, target)
    return None
