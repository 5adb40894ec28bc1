"""Does work in forks of the task process, which have its libraries loaded and leave no state behind in it."""

import contextlib
import gc
import multiprocessing
import os
import shutil
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Generic, TypeVar

from evalsweep.tasks.errors import InputError, Unsuited, located
from evalsweep.workers.process import child

T = TypeVar("T")


class CallFailed(Exception):
    """A call raised something other than a user's error, or its process died."""


class TimedOut(CallFailed):
    pass


class Note:
    """A fork sends this before its reply, to tell how far it has come."""

    def __init__(self, content: Any) -> None:
        self.content = content


class ForkedCall(Generic[T]):
    """This is work that can be pickled, and is done in a fork while other such work goes on."""

    __slots__ = ()

    def before_fork(self) -> None:
        """Loads into the task process itself what later calls can use too."""

    def in_fork(self, scratch: Path, tell: Callable[[Any], None]) -> T:
        """Does the work. What it gives to `tell` becomes its future's `note`."""
        raise NotImplementedError

    def converse(self, scratch: Path, connection: Connection) -> T:
        """A call that also listens to the driver replaces this, and sends each `Note` itself."""
        return self.in_fork(scratch, lambda content: connection.send(Note(content)))

    def after_fork(self, reply: T | Exception) -> T | Exception:
        return reply

    @property
    def time_limit(self) -> float | None:
        return None

    @property
    def leaves_no_state(self) -> bool:
        """If so, it gets no scratch folder, and its fork may go on to another such call, which saves forking."""
        return False

    @property
    def runs_alone(self) -> bool:
        """If so, it never runs beside another call of which that is true."""
        return False


def attempt(work: Callable[[], T]) -> T | Exception:
    """Returns the result, or an exception that the driver can unpickle without importing anything."""
    try:
        return work()
    except BaseException as error:
        with contextlib.suppress(OSError):  # The log may be on a full disk.
            traceback.print_exc()
        if isinstance(error, InputError):
            return (Unsuited if isinstance(error, Unsuited) else InputError)(error.cause, error.remedy)
        return error if isinstance(error, CallFailed) else CallFailed(located(error))


class Fork:
    """It begins with one call. The calls that follow are sent to it."""

    def __init__(self, call: ForkedCall[Any]) -> None:
        context = multiprocessing.get_context("fork")
        # A fork that is kept is killed with the task process, and would leave its folder behind.
        self._scratch = None if call.leaves_no_state else tempfile.mkdtemp(prefix="evalsweep-")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(call, Path(self._scratch or os.devnull), theirs))
        with theirs:
            self._process.start()
        self.call, self.began = call, time.monotonic()

    @property
    def seconds_left(self) -> float | None:
        limit = self.call.time_limit
        return None if limit is None else max(0, self.began + limit - time.monotonic())

    def begin(self, call: ForkedCall[Any]) -> None:
        self.call, self.began = call, time.monotonic()
        self.send(call)

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # `receive` tells of its death.
            self.connection.send(message)

    def kill(self) -> None:
        """Also kills what the work has started."""
        import psutil

        with contextlib.suppress(psutil.Error):
            root = psutil.Process(self._process.pid)
            for process in (root, *root.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def receive(self) -> Any:
        """Waits for a `Note`, or for the call's result or exception."""
        try:
            if not self.connection.poll(self.seconds_left):
                self.kill()
                return TimedOut(f"it did not finish within {self.call.time_limit:g} s")
            return self.connection.recv()
        except (EOFError, OSError):
            return CallFailed("its process died")

    def close(self) -> None:
        self._process.kill()  # It would wait for any thread that the work has left running.
        self._process.join()
        self.connection.close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)


def _work(call: ForkedCall[Any], scratch: Path, connection: Any) -> None:
    child.die_with_parent()
    gc.freeze()  # A collection would touch, and so copy, every page of the parent's libraries.

    def run() -> Any:
        return call.converse(scratch, connection)

    while True:
        connection.send(attempt(run))
        if not call.leaves_no_state:  # A thread of the call may still be listening.
            threading.Event().wait()
        call = connection.recv()


class _Function(ForkedCall[T]):
    def __init__(self, work: Callable[[Path], T], timeout: float | None) -> None:
        self._work, self._timeout = work, timeout

    @property
    def time_limit(self) -> float | None:
        return self._timeout

    def in_fork(self, scratch: Path, tell: Callable[[Any], None]) -> T:
        return self._work(scratch)


def forked(work: Callable[[Path], T], timeout: float | None = None) -> T:
    """Does the work in a copy of this process, with a scratch folder, and waits for it."""
    with contextlib.closing(Fork(_Function(work, timeout))) as fork:
        reply: T | Exception = fork.receive()
    if isinstance(reply, Exception):
        raise reply
    return reply
