"""Finds what a store can spare, and frees it."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalsweep.orchestrator import durable
from evalsweep.orchestrator.store import copies, packs, records, results, runs, upkeep
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.text import label
from evalsweep.orchestrator.watch import staging
from evalsweep.tasks.errors import InputError

_DELETING = "deleting"


def finish_deleting(database: Database) -> None:
    """Removes the rows of the results whose files an earlier `gc` has deleted on a full disk."""
    store = database.folder
    if (store / _DELETING).exists():
        recorded = results.recorded(database)
        upkeep.remove(database, [recorded[name] for name in recorded if (store / f"{name}.void").exists()])
        (store / _DELETING).unlink(missing_ok=True)


@dataclass(frozen=True, slots=True)
class GarbageItem:
    kind: str
    name: str
    paths: Sequence[Path]
    packed_bytes: int = 0

    def bytes(self) -> int:
        """Returns how much removing it frees, which is nothing for a file that has another hard link."""
        files = [file for path in self.paths for file in (path.rglob("*") if path.is_dir() else [path])]
        loose = sum(status.st_size for file in files if file.is_file() and (status := file.stat()).st_nlink == 1)
        return loose + self.packed_bytes


class Garbage:
    """Lists what can be made again without a GPU, and the results that the user wants deleted."""

    def __init__(self, database: Database, to_delete: Sequence[Any]) -> None:
        self._database = database
        self._store = database.folder
        self._to_delete = to_delete
        self._ids = [result.id for result in to_delete]
        runs.refuse_if_any_lives(self._database)
        self._files_in_use = upkeep.files_in_use(database, self._ids) if to_delete else set()
        self._packed = packs.packed(records.folders(self._store))
        # A copy whose original is gone cannot be made again.
        self._copies = [
            copy for copy in copies.unclaimed(database) if staging.has_original(copy) or not Path(copy.folder).is_dir()
        ]
        self.items = [*self._results(), *self._unused()]

    def free(self) -> None:
        self._database.check_writable()
        runs.refuse_if_any_lives(self._database)
        try:
            self._remove_rows()
        except (OSError, InputError):
            # The disk may be full, and removing the files makes room. If their rows stay even so, an empty file has the
            # next run remove them.
            with contextlib.suppress(OSError):
                (self._store / _DELETING).touch()
            self._remove_files(but_marks=True)
            self._remove_rows()
        self._remove_files()
        finish_deleting(self._database)
        for copy in self._copies:
            staging.discard(self._database, copy.folder)
        upkeep.forget_absent_files(self._database)
        records.pack(self._store)
        self._database.compact()

    def _remove_rows(self) -> None:
        # Without its mark, a file that has no row would be restored.
        for result in self._to_delete:
            if (path := self._store / result.record) in self._packed or path.exists():
                records.void(self._store, result.record)
        upkeep.remove(self._database, self._ids)

    def _remove_files(self, *, but_marks: bool = False) -> None:
        paths = [path for item in self.items for path in item.paths]
        for folder in (folders := [path for path in paths if path.is_dir()]):
            shutil.rmtree(folder, ignore_errors=True)
        # A mark goes only after its file, which a rebuild would otherwise restore.
        marks = [path for path in paths if path.suffix == ".void"]
        packs.remove(set(paths) - {*folders, *marks})
        for mark in () if but_marks else marks:
            mark.unlink(missing_ok=True)

    def _item(self, kind: str, name: str, paths: Sequence[Path]) -> GarbageItem:
        return GarbageItem(kind, name, paths, sum(self._packed.get(path, 0) for path in paths))

    def _results(self) -> Iterator[GarbageItem]:
        taken = set(self._files_in_use)
        for result in self._to_delete:
            names = {result.record, result.file} - {None} - taken
            taken |= names
            paths = [self._store / f"{name}{end}" for name in names for end in ("", ".void")]
            yield self._item("result", f"{label(result.model, result.checkpoint, result.step)} on {result.task}", paths)

    def _unused(self) -> Iterator[GarbageItem]:
        store = self._store
        used = upkeep.shards_in_use(self._database, self._ids)
        for name in set(records.names(store)) - results.recorded(self._database).keys():
            with contextlib.suppress(InputError):  # `doctor --rebuild` can restore this result.
                used.update(records.read(store, name).task["shards"])
        if shards := [path for path in store.glob("shards/*/*.parquet") if path.stem not in used]:
            yield GarbageItem("shards", f"{len(shards):,} that no result refers to", shards)
        tasks = upkeep.task_hashes(self._database, self._ids)
        if columns := [path for path in store.glob("columns/*/*.json") if path.stem not in tasks]:
            yield GarbageItem("columns", f"those of {len(columns):,} file(s) that no result refers to", columns)
        in_use = upkeep.files_in_use(self._database, ()) | results.recorded(self._database).keys()
        marks = store.glob("results/*/*.void")
        if left := [mark for mark in marks if mark.relative_to(store).as_posix().removesuffix(".void") not in in_use]:
            paths = [path for mark in left for path in (mark.with_suffix(""), mark)]
            yield self._item("result", f"{len(left):,} that an interrupted gc left", paths)
        if drafts := list(store.glob(f"*/*/{durable.DRAFTS}")):
            yield GarbageItem("drafts", f"{len(drafts):,} that a killed run left", drafts)
        for copy in self._copies:
            kind = "converted copy" if copy.run_id is None else "staged copy"
            if paths := [path for end in ("", ".draft") if (path := Path(copy.folder + end)).exists()]:
                yield GarbageItem(kind, label(copy.model, copy.checkpoint, copy.step), paths)
