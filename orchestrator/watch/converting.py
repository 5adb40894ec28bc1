"""Runs the user's command that turns a distributed checkpoint into a loadable one, once for each."""

import contextlib
import dataclasses
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from evalsweep.orchestrator.checkpoints.discovery import Checkpoint, signature
from evalsweep.orchestrator.checkpoints.distributed import LIGHTNING
from evalsweep.orchestrator.checkpoints.layout import CONFIGS, TOKENIZER
from evalsweep.orchestrator.forks import CallFailed
from evalsweep.orchestrator.store import copies
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.task_process import TaskProcess
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.keys import digest
from evalsweep.workers.process.child import die_with_parent


class Converter:
    """Its process is not the scorer's, since a conversion takes minutes."""

    def __init__(
        self, store: Path, stage: Path | None, timeout: float, log: Path, announce: Callable[[str], None]
    ) -> None:
        self._timeout = timeout
        self._parent = stage.absolute() if stage else store / "converted"
        self._log = log
        self._announce = announce
        self._process = TaskProcess(log, trust_remote_code=True)

    def close(self) -> None:
        self._process.close()

    def is_due(self, checkpoint: Checkpoint) -> bool:
        """Tells whether the checkpoint is to be converted, and has not been yet."""
        return _is_to_convert(checkpoint) and not self._folder(checkpoint).is_dir()

    def loadable(self, database: Database, checkpoint: Checkpoint) -> Checkpoint:
        """Returns the checkpoint with its converted copy, if it needs one. The copy is made the first time."""
        if not _is_to_convert(checkpoint):
            return checkpoint
        if not (folder := self._folder(checkpoint)).is_dir():
            self._convert(database, checkpoint, folder)
        return dataclasses.replace(checkpoint, copy=str(folder), is_staged=False)

    def _convert(self, database: Database, checkpoint: Checkpoint, folder: Path) -> None:
        self._announce(f"converting {checkpoint.label}")
        copies.add(database, str(folder), checkpoint, None)
        try:
            self._process.submit(Convert(checkpoint, folder, self._timeout)).result()
        except CallFailed as error:
            copies.remove(database, str(folder))
            raise InputError(f"it could not be converted ({error}).", f"The log {self._log} has the details.") from None

    def _folder(self, checkpoint: Checkpoint) -> Path:
        key = digest([checkpoint.spec.convert, checkpoint.path, signature(checkpoint)])
        return self._parent / f".evalsweep-{checkpoint.name}-{key[:16]}"


def _is_to_convert(checkpoint: Checkpoint) -> bool:
    is_readable = checkpoint.is_staged or not (checkpoint.copy or checkpoint.is_in_bucket)
    return bool(checkpoint.distributed_format and checkpoint.spec.convert and is_readable)


@dataclass(frozen=True, slots=True)
class Convert:
    checkpoint: Checkpoint
    folder: Path
    timeout: float

    def run(self) -> None:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        from filelock import FileLock

        lock = FileLock(f"{self.folder}.lock")
        with contextlib.suppress(OSError, NotImplementedError):  # The filesystem may have no locks.
            lock.acquire()
        try:
            if not self.folder.is_dir():  # Another run may have had the lock.
                self._convert(Path(f"{self.folder}.draft"))
        finally:
            Path(lock.lock_file).unlink(missing_ok=True)
            lock.release()

    @property
    def _source(self) -> Path:
        """A session converts the copy that it has secured."""
        original, copy = Path(self.checkpoint.path), self.checkpoint.copy
        if not copy:
            return original
        return Path(copy, original.name) if self.checkpoint.distributed_format == LIGHTNING else Path(copy)

    def _convert(self, draft: Path) -> None:
        before = signature(self.checkpoint)
        values = {"src": str(self._source), "dst": str(draft), "name": Path(self.checkpoint.path).name}
        # Split first, so that a path is one argument whatever it holds.
        words = shlex.split(self.checkpoint.spec.convert or "")
        command = [re.sub(r"\{(src|dst|name)\}", lambda match: values[match[1]], word) for word in words]
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            if status := subprocess.run(command, preexec_fn=die_with_parent, timeout=self.timeout).returncode:
                raise CallFailed(f"{command[0]} exited with status {status}")
            if not any(draft.glob("*.safetensors")) and not any(draft.glob("*.bin")):
                raise CallFailed(f"{command[0]} wrote no weights into {{dst}}")
            if any(draft.glob("*/adapter_config.json")):
                raise CallFailed(f"{command[0]} wrote an adapter apart from the weights, which are only its base")
            if signature(self.checkpoint) != before:
                raise CallFailed("its files changed meanwhile")
            self._complete(draft)
            draft.rename(self.folder)
        except subprocess.TimeoutExpired:
            raise CallFailed(f"{command[0]} did not finish within the --load-timeout") from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _complete(self, draft: Path) -> None:
        """Most converters write the weights alone. The rest is taken from the nearest folder that has it."""
        source = Path(self.checkpoint.path)
        parents = [folder for folder in source.parents if folder.is_relative_to(self.checkpoint.origin)]
        folders = (self._source, self._source / "huggingface", *parents)
        configs = next((_files(folder, CONFIGS) for folder in folders if (folder / "config.json").exists()), {})
        tokenizer = next((files for folder in folders if (files := _files(folder, TOKENIZER))), {})
        for name, file in (configs | ({} if _files(draft, TOKENIZER) else tokenizer)).items():
            if not (draft / name).exists():
                (draft / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, draft / name)
        if not any((draft / name).exists() for name in ("config.json", "adapter_config.json")):
            raise CallFailed(f"there is no config.json in {{dst}}, nor in or above {source}")


def _files(folder: Path, patterns: tuple[str, ...]) -> dict[Path, Path]:
    return {path.relative_to(folder): path for pattern in patterns for path in folder.glob(pattern)}
