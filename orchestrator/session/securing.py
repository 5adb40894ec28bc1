"""Keeps a submitted checkpoint's files under another name, so that the trainer may delete it. Training waits for this.

It cannot know yet which files will be loaded, so it takes all that could be, and leaves the optimizer's state.
"""

import contextlib
import dataclasses
import errno
import os
import re
import shutil
import uuid
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from evalsweep.orchestrator.checkpoints import distributed, single_files
from evalsweep.orchestrator.checkpoints.discovery import Checkpoint
from evalsweep.orchestrator.text import relative
from evalsweep.tasks.errors import InputError
from evalsweep.workers.checkpoint.files import Stamp, stamp

PREFIX = ".evalsweep-submitted-"
BESIDE = "_evalsweep"
"""This folder is made beside the checkpoints. The Trainer's `push_to_hub` leaves out names that begin so."""

_WEIGHTS = re.compile(r"(?!optim).*\.safetensors|(pytorch|adapter)_model(?!_fsdp).*\.bin")
_TEXT = re.compile(r".*\.(json|jinja|model|tiktoken|py)|(merges|vocab)\.txt")
_LARGEST_COPIED = 8 << 20
"""A trainer may write its configs and its state again in place, which would change a link too."""

Stamps = dict[str, tuple[Stamp, Stamp]]


def secure(
    checkpoint: Checkpoint, stage: Path | None, store: Path, announce: Callable[[str], None]
) -> tuple[Checkpoint, Stamps]:
    """Returns the checkpoint with its copy, and each file's stamps. `announce` hears of a folder before it is made."""
    source = Path(checkpoint.path).parent if Path(checkpoint.path).is_file() else Path(checkpoint.path)
    run = Path(checkpoint.origin) if source.is_relative_to(checkpoint.origin) else source.parent
    parents = [stage.absolute()] if stage else [store / "staged", run / BESIDE]
    # A copy goes beside the checkpoints if it can, since their disk is the one that has room for such files.
    attempts = [*((parent, False) for parent in parents), *((parent, True) for parent in reversed(parents))]
    cause = ""
    for parent, must_copy in attempts:
        folder = parent / f"{PREFIX}{checkpoint.name[:64]}-{uuid.uuid4().hex[:12]}"
        announce(str(folder))
        try:
            stamps = _fill(folder, source, _files(checkpoint, source), must_copy=must_copy)
        except OSError as error:
            cause = error.strerror or str(error)
            continue
        if must_copy:
            remedy = " Leave out `stage`, or put it on their filesystem." if stage else ""
            text = f"checkpoints in {run} cannot be linked, so `submit` waits while it copies each into {parent}."
            warnings.warn(relative(text + remedy), stacklevel=4)
        return dataclasses.replace(checkpoint, copy=str(folder), is_staged=True), stamps
    raise InputError(
        relative(f"{checkpoint.path} could not be kept in {parents[0]}: {cause}."),
        "Check its files and the space there, or name another folder with `stage`.",
    )


def _files(checkpoint: Checkpoint, source: Path) -> list[Path]:
    if checkpoint.distributed_format == distributed.LIGHTNING:
        return [Path(checkpoint.path)]
    if checkpoint.distributed_format:
        return [path for path in source.rglob("*") if path.is_file()]
    paths = [*source.iterdir(), *source.glob("additional_chat_templates/*")]
    own = single_files.parts(checkpoint.path).values() if checkpoint.kind != "folder" else None
    weights = [path for path in paths if (path.name in own if own else _WEIGHTS.fullmatch(path.name))]
    texts = [path for path in paths if _TEXT.fullmatch(path.name)]
    return [path for path in (*weights, *texts) if path.is_file() and not path.name.startswith(".")]


def _fill(folder: Path, source: Path, files: Sequence[Path], *, must_copy: bool) -> Stamps:
    draft, stamps = folder.with_name(f"{folder.name}.draft"), {}
    try:
        draft.mkdir(parents=True)
        if must_copy and sum(file.stat().st_size for file in files) > shutil.disk_usage(draft).free / 2:
            raise OSError(errno.ENOSPC, "a copy would take over half of the free space, which the trainer needs")
        for file in files:
            (target := draft / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            if must_copy or (_TEXT.fullmatch(file.name) and file.stat().st_size <= _LARGEST_COPIED):
                shutil.copy2(file, target)
            else:
                os.link(file.resolve(), target)
            stamps[str(folder / file.relative_to(source))] = stamp(file), stamp(target)
        draft.rename(folder)
    except BaseException:
        remove(draft)
        raise
    return stamps


def remove(folder: Path) -> None:
    """Also removes the folder beside the checkpoints, if nothing else is in it."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.parent.name == BESIDE:
        with contextlib.suppress(OSError):
            folder.parent.rmdir()


def held_bytes(folder: str) -> int:
    """Returns the space that removing the folder would free. A link to a file that the trainer still has takes none."""
    held = 0
    for path in Path(folder).rglob("*"):
        with contextlib.suppress(OSError):
            status = path.stat()
            held += status.st_size if status.st_nlink == 1 and path.is_file() else 0
    return held
