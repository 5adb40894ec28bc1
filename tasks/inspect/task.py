"""Loads one of Inspect's tasks, and has Inspect run it, with its own solvers, tools and scorers."""

import contextlib
import functools
import glob
import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import inspect_ai
from inspect_ai.model import get_model, get_model_info
from inspect_ai.scorer import Score
from inspect_ai.util import registry_create

from evalsweep.tasks.definitions import Task
from evalsweep.tasks.dialogues.protocol import Asker, Played, Thread
from evalsweep.tasks.errors import InputError, located, summarise
from evalsweep.tasks.harness.data import redirect, side_files
from evalsweep.tasks.harness.sources import Sources
from evalsweep.tasks.inspect import provider, results, seeding
from evalsweep.tasks.inspect.index import SANDBOX_REMEDY
from evalsweep.tasks.inspect.provider import connection
from evalsweep.tasks.options import Options, limited
from evalsweep.tasks.scores import plain

_MOST_AT_ONCE = 1024
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_LACKS_PACKAGE = ("ImportError", "ModuleNotFoundError", "PrerequisiteError")


@functools.cache
def warm() -> None:
    """Does once what Inspect leaves until its first run: that takes longer than a hundred samples do."""
    for entry in entry_points(group="inspect_ai"):
        with contextlib.suppress(Exception):  # Inspect will meet the same fault, and report it.
            entry.load()
    with contextlib.suppress(ImportError):
        importlib.import_module("inspect_ai.agent._acp.server")
    get_model_info("openai/gpt-4o")  # It reads a table in Inspect's own files.


def load(task: Task, options: Options, data_dir: Path | None, scratch: Path) -> tuple["InspectTask", Sources]:
    given = task.config["dataset_kwargs"]["data_files"]
    # Inspect's cache of answers would give one checkpoint another's, and that of datasets would keep a mirror's.
    os.environ |= dict.fromkeys(("INSPECT_CACHE_DIR", "XDG_CACHE_HOME", "XDG_DATA_HOME"), str(scratch))
    os.environ |= {"INSPECT_EVAL_MODEL": provider.CHECKPOINT, "INSPECT_DISPLAY": "none"}
    provider.install()
    sources, imported = redirect(data_dir, scratch, watch_files=True), set(sys.modules)
    seeding.make_repeatable(connection.thread)
    with _explained(task):
        built = _build(task.config["task"], given["file"] and Path(given["file"]), given["arguments"])
        _check(built, may_run_code=given["may_run_code"])
        dialogue = InspectTask(built, options, scratch / "logs")
    # A `.env` file, which Inspect reads, is the machine's and not the task's.
    sources.opened = {path for path in sources.opened if not Path(path).name.startswith(".")}
    if given["file"]:
        # Its data is covered by its samples, of which a limit may use few. All else that it has read is part of it.
        sources.patterns.update(map(glob.escape, _data_file(built, task.folder)))
        sources.side_files = side_files(sources, task.folder, sys.modules.keys() - imported)
    return dialogue, sources


def _data_file(built: Any, folder: Path) -> list[str]:
    location = built.dataset.location
    return [str(folder / location)] if location and (folder / location).is_file() else []


@contextlib.contextmanager
def _explained(task: Task) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"it cannot import its code ({summarise(error)}).", "Install what it names.") from error
    except Exception as error:
        if type(error).__name__ == "GatedRepoError":
            raise InputError("its data is gated.", "Accept its terms on the hub, and set HF_TOKEN.") from error
        remedy = "Check its --task-arg settings, its data and its code."
        if isinstance(error, TypeError) and "keyword argument" in str(error) and task.config["task_args"]:
            remedy = "Correct --task-arg. To give each task its own, use `task_args` in a sweep file."
        raise InputError(f"it could not be loaded ({located(error)}).", remedy) from error


def _build(name: str, file: Path | None, arguments: dict[str, Any]) -> Any:
    """As Inspect does, it makes a file's task from within that file's folder."""
    if file is None:
        return registry_create("task", name, **arguments)
    sys.path.insert(0, str(file.parent))
    with contextlib.chdir(file.parent):
        spec = importlib.util.spec_from_file_location(f"inspect_task_{file.stem}", file)
        assert spec and spec.loader
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return registry_create("task", name, **arguments)


def _check(built: Any, *, may_run_code: bool) -> None:
    if getattr(built, "sample_source", None):
        raise InputError("it makes its samples as it runs.", "Run it with Inspect itself.")
    if not built.scorer:
        raise InputError("it has no scorer.", "Give it one.")
    kinds = {one.sandbox.type for one in (built, *built.dataset) if one.sandbox}
    if others := sorted(kinds - {"local"}):
        raise InputError(f"it needs a {others[0]} sandbox, which evalsweep does not start.", SANDBOX_REMEDY)
    if kinds and not may_run_code:
        raise InputError(
            "it runs code that the model writes.",
            "Pass --allow-code-execution, on a machine where such code can do no harm.",
        )


class InspectTask:
    def __init__(self, built: Any, options: Options, logs: Path) -> None:
        self._built = built
        self._logs = logs
        self.total = len(built.dataset)
        self._samples = built.dataset = built.dataset[: limited(self.total, options.limit)]
        for number, sample in enumerate(self._samples, 1):
            sample.id = number if sample.id is None else sample.id
        self._places = {sample.id: place for place, sample in enumerate(self._samples)}
        if len(self._places) < len(self._samples):
            raise InputError("two of its samples have the same id.", "Give each its own.")
        self.docs = list(map(_document, self._samples))
        self.targets = [sample.target for sample in self._samples]
        self._epochs = options.repeats if options.repeats > 1 else built.epochs or 1
        self.requests = len(self.docs) * self._epochs
        self.budget = built.config.max_tokens or provider.BUDGET
        self.version = built.version
        self._system = options.system
        setup = built.setup if isinstance(built.setup, Sequence) else [built.setup] * bool(built.setup)
        built.setup = [connection.first_step(self._places), *setup]
        # A sample spends its time in the engine's queue, which says nothing about the model.
        built.time_limit = built.working_limit = built.config.timeout = built.config.attempt_timeout = None
        built.model = built.early_stopping = None
        _reject_unreadable_grades()

    def asked(self) -> Any:
        return self.docs

    def rehearse(self, asker: Asker) -> None:
        longest = max(range(len(self.docs)), key=lambda place: len(str(self.docs[place]["input"])))
        self._built.dataset = self._samples.filter(lambda sample: self._places[sample.id] in (0, longest))
        for sample in self._run(asker, epochs=1).samples:
            # Any other error may only come of the rehearsal's made-up answers.
            if sample.error and sample.error.message.startswith(_LACKS_PACKAGE):
                raise InputError(f"it cannot import its code ({sample.error.message[:300]}).", "Install what it names.")

    def play(self, asker: Asker) -> Played | None:
        log = self._run(asker, self._epochs)
        errors = [sample for sample in log.samples if sample.error]
        for sample in errors:
            if asker.fail(Thread(self._places[sample.id], sample.epoch - 1), results.error_of(sample)):
                print(sample.error.traceback, file=sys.stderr)
        return None if errors else results.played(log, self._places)

    def _run(self, asker: Asker, epochs: int) -> Any:
        connection.asker = asker
        self._built.epochs = epochs
        (log,) = inspect_ai.eval(
            self._built,
            get_model(provider.CHECKPOINT),
            log_dir=str(self._logs),
            log_format="eval",
            log_realtime=False,
            log_buffer=_MOST_AT_ONCE,
            display="none",
            ctl_server=False,
            fail_on_error=False,
            max_samples=_MOST_AT_ONCE,
            max_connections=_MOST_AT_ONCE,
            **({"system_message": self._system} if self._system else {}),
        )
        if log.error:
            print(log.error.traceback, file=sys.stderr)
            raise InputError(f"Inspect could not run it ({log.error.message[:300]}).", "Mend the task.")
        return log


def _document(sample: Any) -> dict[str, Any]:
    """It has nothing that differs from one process to the next, so that two results' samples can be paired."""
    asked = sample.input if isinstance(sample.input, str) else list(map(provider.as_message, sample.input))
    metadata = _without_addresses(plain(sample.model_dump(include={"metadata"})["metadata"] or {}))
    return {**metadata, "input": asked, "choices": sample.choices, "target": sample.target}


def _without_addresses(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_addresses(part) for name, part in value.items()}
    if isinstance(value, list):
        return list(map(_without_addresses, value))
    return _ADDRESS.sub("", value) if isinstance(value, str) else value


def _reject_unreadable_grades() -> None:
    """Inspect leaves out a sample whose grade it cannot read, which gives each checkpoint other samples."""
    unscored = Score.unscored

    def rejecting(**fields: Any) -> Any:
        if fields.get("reason") == "grader_failed" and (thread := connection.thread()):
            connection.asker.reject(thread, str(fields.get("explanation") or "").partition("output: ")[2])
        return unscored(**fields)

    Score.unscored = staticmethod(rejecting)
