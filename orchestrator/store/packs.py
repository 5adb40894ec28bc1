"""Packs a checkpoint's result files into one zip file, since clusters limit the number of a user's files.

A file keeps its name in the store, such as `results/3f…/9a….parquet`, whether it lies loose or in a pack of that
folder. A pack is whole before its files are removed, so a kill can leave a file in two places, but never in none.
"""

import contextlib
import io
import uuid
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from evalsweep.orchestrator.durable import durably

_MOST_LOOSE = 3
_LARGEST = 16 << 20
"""A larger file stays loose, since a packed one is read whole."""
_UNREADABLE = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile)


def open_file(path: Path) -> BinaryIO:
    """Opens a file where it lies, or raises `FileNotFoundError`."""
    with contextlib.suppress(FileNotFoundError):
        return path.open("rb")
    for pack in path.parent.glob("*.zip"):
        with contextlib.suppress(KeyError, *_UNREADABLE), zipfile.ZipFile(pack) as archive:
            return io.BytesIO(archive.read(path.name))
    raise FileNotFoundError(path)


def exists(path: Path) -> bool:
    return path.exists() or any(path.name in _sizes(pack) for pack in path.parent.glob("*.zip"))


def packed(folders: Iterable[Path]) -> dict[Path, int]:
    """Returns the size of each packed file of these folders, by the path that it would have if it were loose."""
    packs = [pack for folder in folders for pack in folder.glob("*.zip")]
    return {pack.with_name(name): size for pack in packs for name, size in _sizes(pack).items()}


def damaged(folders: Iterable[Path]) -> list[Path]:
    """Returns the packs whose lists of files cannot be read."""
    return [pack for folder in folders for pack in folder.glob("*.zip") if not _sizes(pack)]


def add(folder: Path, files: Iterable[Path]) -> None:
    """Packs these loose files of the folder, unless they are only a few."""
    small = []
    for file in files:
        with contextlib.suppress(FileNotFoundError):  # Another run may be packing them too.
            if file.stat().st_size <= _LARGEST:
                small.append(file)
    if len(small) > _MOST_LOOSE:
        _write(folder / f"{uuid.uuid4().hex[:12]}.zip", _contents(small))
        for file in small:
            file.unlink(missing_ok=True)


def remove(paths: Collection[Path]) -> None:
    """Removes files wherever they lie. What needs no space comes first, since the disk may be full."""
    by_folder = defaultdict(set)
    for path in paths:
        path.unlink(missing_ok=True)
        by_folder[path.parent].add(path.name)
    kept = {}
    for folder, names in by_folder.items():
        for pack in list(folder.glob("*.zip")):
            if names & (inside := _sizes(pack).keys()):
                kept[pack] = sorted(inside - names)
                if not kept[pack]:
                    pack.unlink()
    for pack, others in kept.items():
        if others:
            _write(pack, _packed_contents(pack, others))


def _sizes(pack: Path) -> dict[str, int]:
    try:
        with zipfile.ZipFile(pack) as archive:
            return {entry.filename: entry.file_size for entry in archive.infolist() if "/" not in entry.filename}
    except _UNREADABLE:
        return {}


def _contents(files: Iterable[Path]) -> Iterator[tuple[str, bytes]]:
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            yield file.name, file.read_bytes()


def _packed_contents(pack: Path, names: Iterable[str]) -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(pack) as archive:
        for name in names:
            with contextlib.suppress(zipfile.BadZipFile):  # This file is damaged, and `doctor` goes on saying so.
                yield name, archive.read(name)


def _write(pack: Path, contents: Iterable[tuple[str, bytes]]) -> None:
    with durably(pack) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, content in contents:
            archive.writestr(name, content)
