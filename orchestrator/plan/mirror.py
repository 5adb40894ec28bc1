"""Brings questions and datasets from a bucket to the driver's disk, where tasks read them as they read any file.

A file's place there depends on its address alone, and is a link to the cache's entry for the object's present version.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path

from evalsweep.orchestrator.durable import draft_of
from evalsweep.tasks.definitions import Task, is_local_data
from evalsweep.tasks.dialogues.settings import DialogueSettings
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.harness.lengths import takes_lengths
from evalsweep.tasks.inspect import index as inspect_index
from evalsweep.tasks.questions.task import is_table
from evalsweep.workers.storage import addresses, cache, client, transfer
from evalsweep.workers.storage.client import Object

_FETCHERS = 8
_OF_RULER = ("ruler", "baber/paul_graham_essays")

_holds: dict[str, cache.Hold] = {}
"""A task may be prepared at any time during a watch, so what was fetched for an address stays until it is replaced."""


def local_name(task: str) -> str:
    """Returns what follows `-t`, with a file of questions in a bucket replaced by its copy."""
    if task.lower().endswith((".yaml", ".yml")) or task.startswith(inspect_index.PREFIX):
        remedy = "It may name files beside it, so copy its folder to a disk."
        addresses.refuse(task.removeprefix(inspect_index.PREFIX), "a task's definition", remedy)
    return _local_file(task)


def with_local_files(settings: DialogueSettings) -> DialogueSettings:
    """Replaces the files that a judge is given by their copies. A baseline that is a checkpoint stays where it is."""
    baseline, references, rubric = settings.baseline, settings.references, settings.rubric
    return dataclasses.replace(
        settings,
        baseline=_local_file(baseline) if baseline and is_table(baseline) else baseline,
        references=references and _local_file(references),
        rubric=_local_file(rubric) if rubric and len(rubric.split()) == 1 else rubric,
    )


def _local_file(name: str) -> str:
    if (address := addresses.parse(name)) is None:
        return name
    if (found := client.describe(address)) is None:
        raise InputError(f"the file {address} does not exist.", "Check the address.")
    _link(address, [found])
    return str(_place(address))


class DataMirror:
    """This is `--data-dir`. If that is in a bucket, only the datasets that tasks need are fetched."""

    def __init__(self, data_dir: Path) -> None:
        self._address = addresses.parse(data_dir)
        is_folder = any(client.list_folder(self._address)) if self._address else data_dir.is_dir()
        if not is_folder:
            cause = f"--data-dir {addresses.shown(data_dir)} is not a folder."
            raise InputError(cause, "Name the folder of your local datasets.")
        self.folder = _place(self._address) if self._address else data_dir.absolute()
        self._fetched: set[str] = set()

    def fetch(self, tasks: Iterable[Task]) -> None:
        """Brings these tasks' folders up to date, once in a run."""
        if not self._address:
            return
        folders = {f"{self._address}/{folder}".rstrip("/") for task in tasks for folder in _folders_of(task)}
        if new := sorted(folders - self._fetched):
            with ThreadPool(_FETCHERS) as fetchers:
                fetchers.map(_mirror, new, chunksize=1)
            self._fetched.update(new)


def _folders_of(task: Task) -> Sequence[str]:
    if takes_lengths(task):
        return _OF_RULER
    if task.setting("questions"):
        return []
    if task.is_dialogue or task.config.keys() & {"custom_dataset", "class"}:
        return [""]  # Its code may ask for any dataset.
    path = task.config.get("dataset_path")
    return [f"{path}/{task.config.get('dataset_name') or 'default'}"] if path and not is_local_data(path) else []


def _mirror(folder: str) -> None:
    objects = [found for found in client.list_tree(folder) if ".." not in found.address.split("/")]
    present = {_place(found.address) for found in objects}
    for path in _place(folder).rglob("*"):
        if path.is_symlink() and path not in present and not path.name.endswith(".draft"):
            path.unlink(missing_ok=True)
    _link(folder, objects)


def _link(address: str, objects: Sequence[Object]) -> None:
    earlier, _holds[address] = _holds.get(address), cache.Hold(map(transfer.key_of, objects))
    if earlier:
        earlier.release()
    for found in objects:
        target, link = transfer.fetch(found).path, _place(found.address)
        with contextlib.suppress(OSError):
            if link.readlink() == target:
                continue
        try:
            link.parent.mkdir(parents=True, exist_ok=True)
            (draft := draft_of(link)).symlink_to(target)
            draft.replace(link)
        except OSError as error:
            raise InputError(f"{link} cannot be written: {error.strerror}.", f"Delete {cache.folder()}.") from None


def _place(address: str) -> Path:
    return cache.folder() / os.path.normpath(f"/{address.replace('://', '/', 1)}").lstrip("/")
