"""Makes a place in a bucket look like a `Path`, so that one piece of code finds and names checkpoints in both."""

import contextlib
import fnmatch
import glob
import os
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path, PurePosixPath
from typing import Self

from evalsweep.workers.checkpoint.files import File
from evalsweep.workers.storage import addresses, client
from evalsweep.workers.storage.client import Object

_LISTERS = 16

_listings: dict["BucketPath", dict[str, Object | None]] = {}
"""Each folder is listed once between one search for checkpoints and the next, so all that follows sees one state."""


def forget_listings() -> None:
    _listings.clear()


@dataclass(frozen=True, slots=True, order=True)
class BucketPath:
    """It has the methods of `Path` that finding checkpoints needs. Those that list raise `InputError`."""

    scheme: str
    parts: tuple[str, ...]
    """The first is the bucket. With none it is the root, which counts as empty."""

    def __str__(self) -> str:
        return f"{self.scheme}://{'/'.join(self.parts)}"

    def __truediv__(self, name: str) -> Self:
        joined = posixpath.normpath("/".join(("", *self.parts, name)))
        return type(self)(self.scheme, tuple(filter(None, joined.split("/"))))

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else ""

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Self:
        return type(self)(self.scheme, self.parts[:-1])

    @property
    def parents(self) -> list[Self]:
        return [self.parent, *self.parent.parents] if self.parts else []

    def exists(self) -> bool:
        return self.is_dir() or self.is_file()

    def is_dir(self) -> bool:
        if (beside := self._beside()) is not None:
            return self.name in beside and beside[self.name] is None
        return any(self._listing())

    def is_file(self) -> bool:
        return self._object() is not None

    def iterdir(self) -> list[Self]:
        return [self / name for name in self._listing() if name]

    def read_bytes(self) -> bytes:
        return self.file().read_bytes()

    def file(self) -> File:
        """Returns the object in the version that was listed."""
        if (found := self._object()) is None:
            raise FileNotFoundError(2, "No such object", str(self))
        return File.of_object(found)

    def matches(self) -> list["BucketPath"]:
        """Returns what this pattern matches, by the rules of `glob.glob`."""
        found = [BucketPath(self.scheme, self.parts[:1])]
        for part in self.parts[1:]:
            if not glob.has_magic(part):
                found = [path / part for path in found]
                continue
            list_ahead(found)
            if part == "**":
                found = [below for path in found for below in _walk(path)]
            else:
                found = [child for path in found for child in path.iterdir() if _fits(child.name, part)]
        list_ahead(found)
        return sorted(path for path in set(found) if path.exists())

    def _object(self) -> Object | None:
        beside = self._beside()
        return self._listing().get("") if beside is None else beside.get(self.name)

    def _beside(self) -> dict[str, Object | None] | None:
        """Returns its folder's listing, if that is known without asking. The user may have no right to ask."""
        for child in (self, *self.parents[:-2]):
            if (listing := _listings.get(child.parent)) is not None:
                return listing if child is self else None if child.name in listing else {}
        return None

    def _listing(self) -> dict[str, Object | None]:
        if (listing := _listings.get(self)) is None:
            if not self.parts or (self._beside() is not None and not self.is_dir()):
                return {}
            listing = _listings[self] = client.list_folder(str(self))
        return listing


Location = Path | BucketPath


def parse(text: str) -> Location:
    """Returns the place that a checkpoint's path or origin names."""
    if address := addresses.parse(text):
        scheme, _, rest = address.partition("://")
        return BucketPath(scheme, ()) / rest
    return Path(text)


def absolute(text: str) -> Location:
    """Makes the path absolute without following links: a checkpoint is named as the user knows it."""
    return parse(text) if addresses.is_address(text) else Path(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111


def is_located(text: str) -> bool:
    """Tells a checkpoint's path on disk or in a bucket from a hub id and a label."""
    return text.startswith(("/", "s3://", "gs://"))


def is_within(path: Location, folder: Location) -> bool:
    return path == folder or folder in path.parents


def is_named_by(path: str, entry: Location) -> bool:
    """Tells whether a path, which may be gone, is or lies within what an entry's folder or glob names."""
    patterns = (str(entry), f"{entry}/*")
    return Path(path).is_relative_to(str(entry)) or any(fnmatch.fnmatch(path, pattern) for pattern in patterns)


def matches(pattern: Location) -> list[Location]:
    if isinstance(pattern, BucketPath):
        return list(pattern.matches())
    return list(map(Path, sorted(glob.glob(str(pattern), recursive=True))))  # noqa: PTH207


def entries(folder: Location) -> dict[str, bool]:
    """Returns the names in a folder in their order, and whether each is a folder. Raises `OSError` as a disk would."""
    if isinstance(folder, Path):
        return {entry.name: entry.is_dir() for entry in sorted(os.scandir(folder), key=lambda entry: entry.name)}
    try:
        return {child.name: child.is_dir() for child in folder.iterdir()}
    except client.Denied as error:
        raise PermissionError(13, error.cause.rstrip(".")) from None


def file(path: Location) -> File:
    return path.file() if isinstance(path, BucketPath) else File(str(path))


def list_ahead(folders: Iterable[Location]) -> None:
    """Lists those that are in a bucket side by side, since each takes a round trip."""

    def list_one(folder: BucketPath) -> None:
        with contextlib.suppress(client.Denied):  # Whoever needs that folder will meet the same refusal.
            folder.iterdir()

    unlisted = [folder for folder in folders if isinstance(folder, BucketPath) and folder not in _listings]
    if unlisted[1:]:
        with ThreadPool(min(_LISTERS, len(unlisted))) as listers:
            listers.map(list_one, unlisted, chunksize=1)


def _fits(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern) and (pattern.startswith(".") or not name.startswith("."))


def _walk(path: BucketPath) -> Iterator[BucketPath]:
    yield path
    children = [child for child in path.iterdir() if _fits(child.name, "*")]
    list_ahead(children)
    for child in children:
        yield from _walk(child)
