"""Notes which of the user's own files a task reads while it is scored, such as a list of accepted answers."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from evalsweep.tasks.definitions import Task
from evalsweep.tasks.harness.index import harness_folder

_SYSTEM = ("/usr", "/lib", "/bin", "/etc", "/proc", "/sys", "/dev", "/var/cache", "/run")
_OURS = Path(__file__).resolve().parents[2]


class ScoringWatch:
    """Watches this process from now on. That cannot be undone, so fork first."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._read: set[str] = set()
        self._written: set[str] = set()
        # Python would take its compiled copy for current if the module is edited within the same second.
        sys.dont_write_bytecode = True
        sys.addaudithook(self._note)

    def files(self, in_task_hash: Collection[str]) -> list[str]:
        """Returns the paths as the task gave them, apart from those that its hash covers already.

        A file beside the task that it tried in vain to open is among them, since it may be there next time.
        """
        read = set(self._read)
        covered = {Path(path).resolve() for path in (*in_task_hash, *self._task.modules(), *self._written)}
        return sorted(path for path in read if Path(path).resolve() not in covered and self._is_the_users(Path(path)))

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            paths = self._read if arguments[2] & os.O_ACCMODE == os.O_RDONLY else self._written
            paths.update(_paths(arguments[:1]))
        elif event == "os.rename":
            self._written.update(_paths(arguments[:2]))
        elif event == "sqlite3.connect":
            self._read.update(_paths(arguments[:1]))
        elif event == "subprocess.Popen" and not isinstance(arguments[1], str | bytes):
            self._read.update(path for path in _paths(arguments[1]) if os.path.isfile(path))  # noqa: PTH113

    def _is_the_users(self, path: Path) -> bool:
        real = path.resolve()
        libraries = {"site-packages", "dist-packages", "nltk_data"}
        if libraries & set(real.parts) or real.parent.suffix in (".dist-info", ".egg-info") or real.is_dir():
            return False
        ours = (_OURS / name for name in ("tasks", "workers", "orchestrator"))
        if any(map(real.is_relative_to, (*ours, harness_folder().parent, Path(os.__file__).resolve().parent))):
            return False
        if real.is_relative_to(self._task.folder.resolve()) or not path.is_absolute():
            return True
        # Hidden folders hold caches and credentials, which belong to the machine and not to the task.
        caches = [folder for name in ("HF_HOME", "NLTK_DATA", "XDG_CACHE_HOME") if (folder := os.environ.get(name))]
        is_machines = any(map(path.is_relative_to, (*_SYSTEM, sys.prefix, *caches))) or "/." in str(path)
        return real.is_file() and not is_machines


def _paths(arguments: Any) -> list[str]:
    paths = [os.path.normpath(path) for path in arguments if isinstance(path, str | Path) and "\0" not in str(path)]
    for place, path in enumerate(paths):
        with contextlib.suppress(ValueError):
            paths[place] = importlib.util.source_from_cache(path) if path.endswith(".pyc") else path
    return paths
