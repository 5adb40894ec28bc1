"""Finds, hashes and links the files of a checkpoint, on whichever node reads them."""

import hashlib
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Self

from evalsweep.tasks.errors import InputError
from evalsweep.workers.errors import explain
from evalsweep.workers.storage import addresses, cache, transfer
from evalsweep.workers.storage.client import Object

Stamp = tuple[int, int, int]
"""Holds size, mtime and ctime. A tool can restore a file's mtime, but not its ctime."""

_SETTLE_NS = 2_000_000_000
_READERS = 4
_LARGEST_GIT_FILE = 10 << 20
"""The hub keeps every larger file outside git, under the SHA-256 of its content."""


@dataclass(frozen=True, slots=True)
class File:
    path: str
    """It is an absolute path, or a name within the hub repository or the bucket."""
    repo: str | None = None
    """A file that must be fetched has this: a repository's id, or a bucket's address."""
    commit: str | None = None
    """It pins the content. For an object it is the version."""
    object: Object | None = field(default=None, compare=False)

    @classmethod
    def of_object(cls, found: Object) -> Self:
        bucket, key = addresses.split(found.address)
        return cls(key, bucket, f"{found.version}-{found.size}", found)

    @property
    def shown(self) -> str:
        return self.object.address if self.object else self.id

    @property
    def id(self) -> str:
        return f"{self.repo}@{self.commit}/{self.path}" if self.repo else self.path

    def locate(self) -> Path:
        """Returns the file on this node, and downloads it if need be."""
        if not self.repo:
            return Path(self.path)
        if self.object:
            return transfer.fetch(self.object).path
        try:
            return self.download()
        except Exception as error:
            raise InputError(
                f"{self.path} of {self.repo} could not be fetched ({explain(error)}).",
                "Check the network and HF_TOKEN.",
            ) from error

    def read_bytes(self) -> bytes:
        with cache.holding(cache_keys([self])):
            return self.locate().read_bytes()

    def is_here(self) -> bool:
        """Tells whether `locate` would need no download."""
        if not self.repo:
            return True
        if self.object:
            return cache.find(transfer.key_of(self.object)) is not None
        from huggingface_hub import try_to_load_from_cache

        return isinstance(try_to_load_from_cache(self.repo, self.path, revision=self.commit), str)

    def download(self) -> Path:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        assert self.repo
        # They would garble the live display.
        disable_progress_bars("huggingface_hub")
        return Path(hf_hub_download(self.repo, self.path, revision=self.commit))


@dataclass(frozen=True, slots=True)
class Digest:
    sha256: str
    stamp: Stamp
    settled: bool = True
    """It is False for a file so new that a filesystem with coarse times could hide a further write."""


def stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def cache_keys(files: Iterable[File]) -> list[cache.Key]:
    """Returns the cache's keys for those of the files that are in a bucket."""
    return [transfer.key_of(file.object) for file in files if file.object]


def fetch(files: Iterable[File]) -> None:
    """Fetches those of the files that are in a bucket, side by side."""
    if objects := [file.object for file in files if file.object]:
        with ThreadPool(_READERS) as readers:
            readers.map(transfer.fetch, objects, chunksize=1)


def _hub_blob_name(path: Path) -> str | None:
    """Returns the 64-digit name under which a repository in the hub's cache holds this file, if one does.

    Links are followed one at a time. For a file stored through Xet, the repository's `blobs/<SHA-256>` is itself a
    link, to the cache's `blobs/<xx>/<Xet hash>`, whose name looks the same but is another kind of hash.
    """
    while True:
        folder = path.parent.resolve()
        # huggingface_hub makes these paths, but has no function that reads one back.
        in_repository = folder.name == "blobs" and folder.parent.name.startswith("models--")
        if in_repository and re.fullmatch("[0-9a-f]{64}", path.name):
            return path.name
        if not path.is_symlink():
            return None
        path = folder / path.readlink()


def digest_file(file: File, cancelled: threading.Event | None = None, *, again: bool = False) -> Digest:
    if file.object:
        return Digest(transfer.fetch(file.object, cancelled).sha256, (file.object.size, 0, 0))
    path = file.locate()
    try:
        before, started = stamp(path), time.time_ns()
        # In a repository that uses SHA-256 for git, a small file's name covers git's header as well as its content.
        if before[0] > _LARGEST_GIT_FILE and (name := _hub_blob_name(path)):
            return Digest(name, before)
        content = hashlib.sha256()
        with path.open("rb", buffering=0) as stream:
            while chunk := stream.read(1 << 22):
                if cancelled and cancelled.is_set():
                    raise InputError("hashing was interrupted.")
                content.update(chunk)
        if (after := stamp(path)) != before:
            # Making or removing a hard link changes the ctime alone.
            if after[:2] == before[:2] and not again:
                return digest_file(file, cancelled, again=True)
            raise InputError(f"{path} changed while it was read.", "Run again when it has been written.")
    except OSError as error:
        remedy = "Every node must see it at this path. If a trainer deletes checkpoints, use --stage."
        raise InputError(f"{path} cannot be read: {error.strerror}.", remedy) from error
    return Digest(content.hexdigest(), before, settled=started - min(before[1:]) > _SETTLE_NS)


def digest_files(
    files: Mapping[str, File], report: Callable[[str, Digest], None], cancelled: threading.Event | None = None
) -> None:
    """Hashes files side by side, and reports each at once."""
    # An executor's threads are joined at exit, so a mount that hangs would keep the process from ending.
    with ThreadPool(_READERS) as readers:
        readers.map(lambda name: report(name, digest_file(files[name], cancelled)), files, chunksize=1)


def link(files: Mapping[str, File], folder: Path) -> None:
    """Fills a folder with links to these files alone, so that a library can load nothing that was not hashed."""
    folder.mkdir(parents=True, exist_ok=True)
    cache.Hold(cache_keys(files.values()), links=folder)
    fetch(files.values())
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(file.locate())


def check_unchanged(files: Mapping[str, File], digests: Mapping[str, Digest]) -> None:
    for name, file in files.items():
        digest = digests[name]
        if file.object:
            _check_fetched(file.object, digest)
            continue
        path = file.locate()
        if file.repo or (digest.settled and path.exists() and stamp(path) == digest.stamp):
            continue
        if not path.exists():
            raise InputError(
                f"{path} disappeared before it was loaded.", "Use --stage to keep checkpoints until their turn."
            )
        if digest_file(file).sha256 != digest.sha256:
            raise InputError(f"{path} changed after it was hashed.", "Run again when it has been written.")


def _check_fetched(fetched: Object, digest: Digest) -> None:
    """The digest may be of another node's transfer, or of an earlier run's."""
    entry = cache.find(key := transfer.key_of(fetched))
    if entry is None or entry.sha256 != digest.sha256:
        cache.discard(key)
        raise InputError(f"this node's copy of {fetched.address} is not the one that was hashed.", "Run again.")
