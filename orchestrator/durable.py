"""Writes a file so that after a crash it is whole or absent."""

import contextlib
import errno
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from evalsweep.tasks.errors import InputError
from evalsweep.workers.storage import addresses, client

DRAFTS = ".*.draft"
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, None)


def durably(path: Path) -> contextlib.AbstractContextManager[BinaryIO]:
    """The path may be an address in a bucket, such as `Path("s3://bucket/scores.csv")`."""
    return _in_bucket(address) if (address := addresses.parse(path)) else _on_disk(path)


@contextlib.contextmanager
def _in_bucket(address: str) -> Iterator[BinaryIO]:
    if not addresses.split(address)[1]:
        raise InputError(f"{address} is a bucket.", "Name a file in it.")
    with tempfile.TemporaryDirectory(prefix="evalsweep-") as folder:
        # Its name gives the object its content type, by which a browser shows a report.
        with _on_disk(draft := Path(folder, Path(address).name)) as stream:
            yield stream
        client.upload(draft, address)


@contextlib.contextmanager
def _on_disk(path: Path) -> Iterator[BinaryIO]:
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
    if addresses.is_address(path):
        with durably(path) as stream:
            yield stream
        return
    if path.is_dir():
        raise InputError(f"{path} is a folder.", "Name a file.")
    with path.open("wb") if path.exists() and not path.is_file() else durably(path.resolve()) as stream:
        yield stream


def size_of(path: Path) -> int:
    """Returns the size of what has been written, on disk or in a bucket."""
    if address := addresses.parse(path):
        with contextlib.suppress(client.Denied):  # The user may have the right to write alone.
            return found.size if (found := client.describe(address)) else 0
        return 0
    return path.stat().st_size


def draft_of(path: Path) -> Path:
    return path.with_name(DRAFTS.replace("*", uuid.uuid4().hex))
