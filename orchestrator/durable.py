"""Writes a file so that after a crash it is whole or absent."""

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from evalsweep.tasks.errors import InputError

DRAFTS = ".*.draft"
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, None)


@contextlib.contextmanager
def durably(path: Path) -> Iterator[BinaryIO]:
    draft = draft_of(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        remedy = "Free some space" if error.errno in _FULL else "Check the path and its permissions"
        raise InputError(
            f"{path} cannot be written: {error.strerror or error}.", f"{remedy}, then run again."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def users_file(path: Path) -> Iterator[BinaryIO]:
    """Writes durably, unless the path is a pipe or a device. Neither they nor a link may be replaced."""
    if path.is_dir():
        raise InputError(f"{path} is a folder.", "Name a file.")
    with path.open("wb") if path.exists() and not path.is_file() else durably(path.resolve()) as stream:
        yield stream


def draft_of(path: Path) -> Path:
    return path.with_name(DRAFTS.replace("*", uuid.uuid4().hex))
