"""Has the other nodes of a Ray cluster prepare and score tasks, while this machine's cores cannot keep up.

A call travels with the files that it reads, and comes back with those that it wrote, so no node needs the store.
Whatever goes wrong there, the call is run here instead. A helper can therefore only make a run faster.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import itertools
import os
import pickle
import platform
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol, Self

from evalsweep.orchestrator.cluster import Cluster
from evalsweep.orchestrator.durable import durably
from evalsweep.orchestrator.task_process import MOST_PARALLEL, Call, Submitted, TaskProcess
from evalsweep.workers import messages

Files = dict[str, bytes]

_BACKLOG_SECONDS = 2
_IDLE_SECONDS = 30
"""A helper that has had no call for this long ends, so that an autoscaler can take its node away."""
_ASK_AGAIN_SECONDS = 60
_MOST_BYTES = 256 << 20


class Portable(Protocol):
    """This is a `ForkedCall` that another node can run, if its `is_portable` is true."""

    store: Path

    def packed(self) -> tuple[Self, dict[str, Path]]:
        """Returns the call to send, and the files that it reads, by their names in the folder that it will be given."""

    def moved_to(self, folder: Path) -> Self:
        """Returns the call as it reads from this folder, and writes into its `store`."""

    def brought_back(self, result: Any, folder: Path) -> Any:
        """Returns the moved call's result as this one would have given it, or raises if that cannot be."""


class Helpers:
    def __init__(
        self, process: TaskProcess, cluster: Cluster, warm_up: Call[None], notice: Callable[[str], None]
    ) -> None:
        self._process = process
        self._cluster = cluster
        self._warm_up = warm_up
        self._notice = functools.cache(notice)
        self._numbers = itertools.count()
        self._errands: dict[int, Future[bytes | None]] = {}
        self._closed = threading.Event()
        cluster.to_helpers = self._receive
        threading.Thread(target=self._watch_backlog, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch_backlog(self) -> None:
        while not self._closed.wait(0.5):
            if self._process.backlog_seconds() > _BACKLOG_SECONDS:
                self._cluster.tell_helpers(messages.StartHelpers())
                self._closed.wait(_ASK_AGAIN_SECONDS)

    def _receive(self, event: messages.HelperStarted | messages.ErrandDone | None) -> None:
        """None says that the pool has ended."""
        if isinstance(event, messages.HelperStarted):
            threading.Thread(target=self._employ, args=(event,), daemon=True).start()
        elif isinstance(event, messages.ErrandDone):
            self._errands.pop(event.number, Future()).set_result(event.answer)
        else:
            self.close()
            while self._errands:
                self._errands.popitem()[1].set_result(None)

    def _employ(self, helper: messages.HelperStarted) -> None:
        with contextlib.suppress(_Gone):
            theirs, ours = self._ask(helper.node, _software), _software()
            if other := next((name for name in ours if theirs.get(name, ours[name]) != ours[name]), None):
                self._notice(
                    f"{helper.host} has another {other} than this machine, so it prepares and scores no tasks."
                )
            else:
                self._ask(helper.node, functools.partial(_run_here, self._warm_up))
                # Half of its cores are left to its workers.
                count = max(1, min(helper.cpus // 2, MOST_PARALLEL))
                lanes = [threading.Thread(target=self._serve, args=(helper.node,), daemon=True) for _ in range(count)]
                for lane in lanes:
                    lane.start()
                for lane in lanes:
                    lane.join()
        self._cluster.tell_helpers(messages.EndHelper(helper.node))

    def _serve(self, node: str) -> None:
        while submitted := self._process.lend(_IDLE_SECONDS):
            try:
                result = self._run_there(node, submitted)
            except Exception as error:
                self._process.take_back(submitted)
                if isinstance(error, _Gone):
                    return
            else:
                submitted.reply.set_result(result)

    def _run_there(self, node: str, submitted: Submitted) -> Any:
        call, paths = submitted.call.packed()
        if sum(path.stat().st_size for path in paths.values()) > _MOST_BYTES:
            raise ValueError("its files are too large to send")
        files = {name: path.read_bytes() for name, path in paths.items()}
        result, written = self._ask(node, functools.partial(_run_moved, call, files))
        for name, content in written.items():
            with durably(call.store / name) as stream:
                stream.write(content)
        return result

    def _ask(self, node: str, work: Callable[[], Any]) -> Any:
        self._errands[number := next(self._numbers)] = errand = Future[bytes | None]()
        if self._closed.is_set():
            raise _Gone
        self._cluster.tell_helpers(messages.Errand(node, number, pickle.dumps(work)))
        if (answer := errand.result()) is None:
            raise _Gone
        if (result := pickle.loads(answer)) is None:
            raise ValueError("the call failed there")
        return result


class _Gone(Exception):
    """The helper has died, or cannot run our code."""


# What follows is run by a helper, on its own node.


@functools.cache
def _software() -> dict[str, str]:
    """Lists all that a prompt or a score could depend on: every library's version, and our own code."""
    ours = hashlib.sha256()
    for package in ("tasks", "workers", "orchestrator"):
        for file in sorted(Path(*sys.modules[f"evalsweep.{package}"].__path__).rglob("*.py")):
            ours.update(file.read_bytes())
    # The first on the path is the one that is imported. A build for the CPU or a GPU has its own suffix.
    installed = reversed(list(importlib.metadata.distributions()))
    versions = {library.name: library.version.partition("+")[0] for library in installed if library.name}
    return versions | {"evalsweep": ours.hexdigest(), "Python": ".".join(platform.python_version_tuple()[:2])}


@functools.cache
def _process() -> TaskProcess:
    os.environ["HF_HUB_OFFLINE"] = "1"
    return TaskProcess(Path(os.devnull), trust_remote_code=False, parallel=MOST_PARALLEL)


def _run_here(call: Call[None]) -> bool:
    return _process().submit(call).exception() is None


def _run_moved(call: Any, files: Files) -> tuple[Any, Files] | None:
    """Returns the call's result, and the files that it has added to the store. If it fails, returns None."""
    with tempfile.TemporaryDirectory(prefix="evalsweep-") as scratch, contextlib.suppress(Exception):
        folder = Path(scratch)
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        moved = call.moved_to(folder)
        result = call.brought_back(_process().submit(moved).result(), folder)
        written = (path for path in moved.store.rglob("*.parquet") if str(path.relative_to(folder)) not in files)
        return result, {str(path.relative_to(moved.store)): path.read_bytes() for path in written}
    return None
