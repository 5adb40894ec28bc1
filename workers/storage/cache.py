"""Keeps fetched files on this node's disk, and removes the least recently used when they outgrow a bound.

Any number of processes share it. An entry is a folder named for its key and its size, so that one listing adds them up.
"""

import contextlib
import hashlib
import json
import os
import platform
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from evalsweep.tasks.errors import InputError

_DEFAULT_SIZE = "100GB"
_SPARE_BYTES = 2 << 30
"""Entries also make way when the disk has less than this left."""
_LAPSE_SECONDS = 86_400
"""The holds of another host, which shares the folder, count for this long."""
_RECORD = "record.json"


class Entry(NamedTuple):
    path: Path
    sha256: str


@dataclass(frozen=True, slots=True)
class Key:
    identity: str
    """It names one content for good."""
    size: int
    name: str
    """The file gets this name, since libraries tell formats by it."""

    @property
    def folder_name(self) -> str:
        return f"{hashlib.sha256(self.identity.encode()).hexdigest()[:32]}-{self.size}"


class Hold:
    """Keeps entries from being removed until it is released, its process ends, or the folder `links` is gone."""

    def __init__(self, keys: Iterable[Key], links: Path | None = None) -> None:
        self._file: Path | None = None
        if names := [key.folder_name for key in keys]:
            holder = {"host": platform.node(), "pid": os.getpid(), "links": links and str(links), "entries": names}
            with _locked():
                self._file = folder() / "holds" / uuid.uuid4().hex
                self._file.write_text(json.dumps(holder))

    def release(self) -> None:
        if self._file:
            self._file.unlink(missing_ok=True)


@contextlib.contextmanager
def holding(keys: Iterable[Key]) -> Iterator[None]:
    hold = Hold(keys)
    try:
        yield
    finally:
        hold.release()


def folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "evalsweep")
    named = os.environ.get("EVALSWEEP_CACHE") or usual
    if "://" in str(named):
        raise InputError("EVALSWEEP_CACHE must be on a disk.", "Name a folder on the node's own.")
    return Path(named).expanduser().absolute() / "fetched"


def bound() -> int:
    return parse_size(os.environ.get("EVALSWEEP_CACHE_SIZE") or _DEFAULT_SIZE, "EVALSWEEP_CACHE_SIZE")


def parse_size(text: str, setting: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i)?)?b?", text.strip().lower())):
        raise InputError(f"{setting} cannot be '{text}'.", "Give a size such as 500GB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def find(key: Key) -> Entry | None:
    """Returns the entry, unless it is absent, unfinished, or has been changed since it was written."""
    place = folder() / "entries" / key.folder_name
    with contextlib.suppress(OSError, ValueError):
        sha256, *stamp = json.loads((place / _RECORD).read_bytes())
        if stamp == _stamp(path := place / "file" / key.name):
            os.utime(place)
            return Entry(path, sha256)
    return None


def obtain(key: Key, write: Callable[[BinaryIO], str]) -> Entry:
    """Returns the entry. If there is none, one process makes it with `write`, which returns the content's SHA-256."""
    if entry := find(key):
        return entry
    from filelock import FileLock

    place = folder() / "entries" / key.folder_name
    with holding([key]), _explained():
        with _locked():
            _make_room(0 if place.is_dir() else key.size)
            (place / "file").mkdir(parents=True, exist_ok=True)
        with FileLock(place / "lock"):
            if entry := find(key):
                return entry
            draft, path = place / "draft", place / "file" / key.name
            try:
                with draft.open("wb") as stream:
                    sha256 = write(stream)
                    stream.flush()
                    os.fsync(stream.fileno())  # After a crash, the record must not vouch for what was never written.
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
            (place / _RECORD).write_text(json.dumps([sha256, *_stamp(path)]))
            return Entry(path, sha256)


def discard(key: Key) -> None:
    (folder() / "entries" / key.folder_name / _RECORD).unlink(missing_ok=True)


def trim() -> None:
    """Brings the cache back within its bound, which the entries that were held may have passed."""
    with contextlib.suppress(InputError):
        if folder().is_dir():
            with _locked():
                _make_room(0)


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _make_room(size: int) -> None:
    entries = folder() / "entries"
    sizes = {place: int(place.name.rpartition("-")[2]) for place in entries.glob("*-*[0-9]")}
    excess = size + max(sum(sizes.values()) - bound(), _SPARE_BYTES - shutil.disk_usage(entries).free)
    held = _held()
    if excess <= 0:
        return
    for place in sorted((place for place in sizes if place.name not in held), key=lambda place: place.stat().st_mtime):
        shutil.rmtree(place, ignore_errors=True)
        if (excess := excess - sizes[place]) <= 0:
            return


def _held() -> set[str]:
    """Returns the names of the entries that are held, and removes the holds that have lapsed."""
    import psutil

    names: set[str] = set()
    for file in (folder() / "holds").iterdir():
        with contextlib.suppress(FileNotFoundError, ValueError):
            holder = json.loads(file.read_bytes())
            if holder["host"] != platform.node():
                is_alive = time.time() - file.stat().st_mtime < _LAPSE_SECONDS
            else:
                is_alive = psutil.pid_exists(holder["pid"]) and (not holder["links"] or Path(holder["links"]).exists())
            if is_alive:
                names.update(holder["entries"])
                continue
        file.unlink(missing_ok=True)
    return names


@contextlib.contextmanager
def _locked() -> Iterator[None]:
    from filelock import FileLock

    with _explained():
        # Others who use this machine may have no right to the bucket.
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in ("entries", "holds"):
            (folder() / name).mkdir(exist_ok=True)
        with FileLock(folder() / "lock"):
            yield


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (OSError, NotImplementedError) as error:
        raise InputError(
            f"the cache {folder()} cannot be written: {getattr(error, 'strerror', None) or error}.",
            "Set EVALSWEEP_CACHE to a folder on a local disk that has room for three checkpoints a worker.",
        ) from None
