"""Finds the code of a dialogue by the name of its source, so that nothing else needs to know the sources.

A source is a module with the functions of `Source`. A task names its source under `dialogue` in its config.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

from evalsweep.tasks.definitions import Task
from evalsweep.tasks.options import Options

if TYPE_CHECKING:
    from evalsweep.tasks.dialogues.protocol import Dialogue
    from evalsweep.tasks.harness.sources import Sources

_MODULES = {"file": "evalsweep.tasks.dialogues.file_task", "inspect": "evalsweep.tasks.inspect.task"}


class Source(Protocol):
    def warm(self) -> None:
        """Imports what every fork would otherwise import again."""

    def load(self, task: Task, options: Options, data_dir: Path | None, scratch: Path) -> "tuple[Dialogue, Sources]":
        """Loads the task's data and code, which may change the whole process. It goes on to note what they read."""


def source_of(task: Task) -> Source:
    return cast(Source, import_module(_MODULES[task.config["dialogue"]]))
