"""Notes which of the user's own files a task reads while it is scored, such as a list of accepted answers."""

import contextlib
import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

from evalsweep.tasks.definitions import Task
from evalsweep.tasks.harness.index import harness_folder

Use = Literal["read", "written", "listed", "checked"]

_SYSTEM = ("/usr", "/lib", "/bin", "/etc", "/proc", "/sys", "/dev", "/var/cache", "/run")
_OURS = Path(__file__).resolve().parents[2]
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND


class ScoringWatch:
    """Watches this process and its forks from now on. That cannot be undone, so fork first."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._noted: set[tuple[Use, str]] = set()
        # Scorers fork to have a time limit, and their children's notes must come back too.
        self._notes = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        # Python would take its compiled copy for current if the module is edited within the same second.
        sys.dont_write_bytecode = True
        sys.addaudithook(self._audit)
        stat = os.stat

        # Asking whether a file exists raises no audit event. pandas also asks that before a compiled reader opens it.
        def watched_stat(path: Any, *arguments: Any, **settings: Any) -> os.stat_result:
            self._note("checked", path)
            return stat(path, *arguments, **settings)

        os.stat = watched_stat

    def files(self, in_task_hash: Collection[str]) -> list[str]:
        """Returns the paths as the task gave them, apart from those that its hash covers already.

        A file beside the task that it looked for in vain is among them, since it may be there next time.
        """
        self._notes.seek(0)
        notes = [os.fsdecode(note).split(" ", 1) for note in self._notes.read().split(b"\0")[:-1]]
        written = [path for use, path in notes if use == "written"]
        covered = {Path(path).resolve() for path in (*in_task_hash, *self._task.modules(), *written)}
        paths = {path for use, path in notes if self._is_the_users(use, Path(path))}
        return sorted(path for path in paths if Path(path).resolve() not in covered)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self._note("written" if arguments[2] & _WRITING else "read", arguments[0])
        elif event == "os.rename":
            self._note("written", arguments[1])
        elif event == "sqlite3.connect":
            self._note("read", arguments[0])
        elif event in ("os.listdir", "os.scandir") and "importlib" not in sys._getframe(1).f_code.co_filename:
            self._note("listed", arguments[0])
        elif event in ("subprocess.Popen", "os.system"):
            command, folder = arguments[1:3] if event == "subprocess.Popen" else (arguments[0], None)
            words = list(map(os.fsdecode, command if isinstance(command, list | tuple) else [command]))
            for word in {*words, *re.split(r"[\s'\"<;|&=]+", " ".join(words))}:
                if os.access(path := Path(os.fsdecode(folder or ""), word), os.F_OK):
                    self._note("read", path)

    def _note(self, use: Use, given: Any) -> None:
        if not isinstance(given, str | bytes | Path) or "\0" in (path := os.path.normpath(os.fsdecode(given))):
            return
        with contextlib.suppress(ValueError):
            path = importlib.util.source_from_cache(path) if path.endswith(".pyc") else path
        if (use, path) not in self._noted and len(path) < 1024:
            self._noted.add((use, path))
            self._notes.write(os.fsencode(f"{use} {path}\0"))

    def _is_the_users(self, use: str, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        libraries = {"site-packages", "dist-packages", "nltk_data", "__pycache__"}
        if libraries & set(real.parts) or real.parent.suffix in (".dist-info", ".egg-info"):
            return False
        ours = (_OURS / name for name in ("tasks", "workers", "orchestrator"))
        if any(map(real.is_relative_to, (*ours, harness_folder().parent, Path(os.__file__).resolve().parent))):
            return False
        if os.path.isdir(real) != (use == "listed"):  # noqa: PTH112
            return False
        if real.is_relative_to(folder := self._task.folder.resolve()) or not path.is_absolute():
            within = real.relative_to(folder) if real.is_relative_to(folder) else path
            return use == "read" or not any(part.startswith(".") and part != ".." for part in within.parts)
        # Hidden folders hold caches and credentials, which belong to the machine and not to the task.
        caches = [cache for name in ("HF_HOME", "NLTK_DATA", "XDG_CACHE_HOME") if (cache := os.environ.get(name))]
        is_machines = any(map(path.is_relative_to, (*_SYSTEM, sys.prefix, *caches))) or "/." in str(path)
        return use == "read" and os.path.isfile(real) and not is_machines  # noqa: PTH113
