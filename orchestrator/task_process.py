"""Runs what needs lm-eval or a tokenizer in a process of its own, which can be killed and never holds up the driver."""

import contextlib
import gc
import multiprocessing
import tempfile
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar, cast

from evalsweep.tasks.errors import InputError, Unsuited, summarise
from evalsweep.workers.process import child

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
_BEGUN = "begun"


class Call(Protocol[T_co]):
    """This is work that can be pickled, and is done in the task process."""

    def run(self) -> T_co: ...


class CallFailed(Exception):
    """A call raised something other than a user's error, or its process died."""


class TimedOut(CallFailed):
    pass


class TaskProcess:
    """Runs calls in order. The process starts with the first, and again whenever it has died."""

    def __init__(self, log: Path, *, trust_remote_code: bool) -> None:
        self.log = log
        self._env = {"HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1", "DISABLE_MULTIPROC": "1"}
        if not trust_remote_code:
            # Some tasks take their metric from `evaluate`, which downloads its code from the hub.
            self._env["HF_EVALUATE_OFFLINE"] = "1"
        self._calls: SimpleQueue[tuple[Call[Any], Future[Any]] | None] = SimpleQueue()
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._child: child.Child | None = None
        self._closed = False
        self._lock = threading.Lock()
        threading.Thread(target=self._serve, daemon=True).start()

    def submit(self, call: Call[T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((call, future))
        return future

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._child:
                self._child.close()
        self._calls.put(None)

    def _serve(self) -> None:
        while submitted := self._calls.get():
            call, future = submitted
            try:
                future.set_result(self._run(call))
            except Exception as error:
                future.set_exception(error)

    def _run(self, call: Call[T]) -> Any:
        reply = self._send(call)
        if isinstance(reply, child.Exited):
            # It died before it began the call, perhaps long ago, so the call is not to blame.
            self._child = None
            reply = self._send(call)
        if not isinstance(reply, child.Exited):
            reply = self._replies.get()
        if isinstance(reply, child.Exited):
            self._child = None
            raise CallFailed(f"its process died with status {reply.status}")
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _send(self, call: Call[T]) -> Any:
        """Returns `_BEGUN` once the process has the call, or `Exited`."""
        with self._lock:
            if self._closed:
                raise CallFailed("the run has ended")
            try:
                self._child = self._child or child.Child(__name__, self.log, self._replies.put, self._env)
            except OSError as error:
                raise CallFailed(summarise(error)) from None
            self._child.send(call)
        return self._replies.get()


def _attempt(work: Callable[[], T]) -> T | Exception:
    """Returns the result, or an exception that the driver can unpickle without importing anything."""
    try:
        return work()
    except BaseException as error:
        with contextlib.suppress(OSError):  # The log may be on a full disk.
            traceback.print_exc()
        if isinstance(error, InputError):
            return (Unsuited if isinstance(error, Unsuited) else InputError)(error.cause, error.remedy)
        return error if isinstance(error, CallFailed) else CallFailed(summarise(error))


def forked(work: Callable[[Path], T], timeout: float | None = None) -> T:
    """Does the work in a copy of this process, with a scratch folder, so that it leaves no state for the next call."""
    context = multiprocessing.get_context("fork")
    reading, writing = context.Pipe(duplex=False)

    def do_work(scratch: Path) -> None:
        child.die_with_parent()
        gc.freeze()  # A collection would touch, and so copy, every page of the parent's libraries.
        writing.send(_attempt(lambda: work(scratch)))

    with tempfile.TemporaryDirectory(prefix="evalsweep-") as scratch, reading:
        process = context.Process(target=do_work, args=(Path(scratch),))
        with writing:
            process.start()
        try:
            if not reading.poll(timeout):
                _kill_tree(cast(int, process.pid))
                raise TimedOut(f"it did not finish within {timeout:g} s")
            reply: T | Exception = reading.recv()
        except (EOFError, OSError):
            raise CallFailed("its process died") from None
        finally:
            process.kill()  # It would wait for any thread that the work has left running.
            process.join()
    if isinstance(reply, Exception):
        raise reply
    return reply


def _kill_tree(pid: int) -> None:
    import psutil

    root = psutil.Process(pid)
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            process.kill()


def main() -> None:
    child.die_with_parent()
    connection = child.connect()
    with contextlib.suppress(EOFError, OSError):
        while call := connection.recv():
            connection.send(_BEGUN)
            connection.send(_attempt(call.run))


if __name__ == "__main__":
    # As `__main__`, this module's exception class would not be the one that the driver knows.
    from evalsweep.orchestrator.task_process import main as imported_main

    imported_main()
