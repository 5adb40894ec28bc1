"""Starts a process of ours that exchanges pickled messages with the driver.

It is no `multiprocessing.Process`, which would import the user's main script again, and share the terminal's Ctrl-C.
"""

import contextlib
import ctypes
import functools
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import Any, BinaryIO

from evalsweep.workers.process.environment import NO_TELEMETRY, collect_garbage_rarely

_FLUSH_SECONDS = 1


@dataclass(frozen=True, slots=True)
class Exited:
    """This is the last thing that a child delivers."""

    status: int


def open_log(log: Path) -> BinaryIO:
    """Opens the log, or nothing on a full disk, where the log is what can best be spared."""
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        return log.open("ab")
    except OSError:
        return Path(os.devnull).open("ab")


class Child:
    def __init__(self, module: str, log: Path, deliver: Callable[[Any], None], env: Mapping[str, str | None]) -> None:
        """A variable that is None in `env` is removed."""
        variables = {**os.environ, **NO_TELEMETRY, **env}
        ours, theirs = Pipe()
        with theirs, open_log(log) as output:
            self._process = subprocess.Popen(
                # -P keeps the working folder off the path, where a user's `datasets.py` would shadow the library.
                [sys.executable, "-P", "-u", "-m", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env={name: value for name, value in variables.items() if value is not None},
                start_new_session=True,
            )
        self._connection = ours
        self._outbox: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=self._write, daemon=True).start()
        threading.Thread(target=self._read, args=(deliver,), daemon=True).start()

    def send(self, message: object) -> None:
        """Queues the message. It never blocks, however busy the child is."""
        self._outbox.put(message)

    def flush(self) -> None:
        """Waits a moment for what is queued to be sent, after which it arrives even if this process is killed."""
        self._outbox.put(sent := threading.Event())
        sent.wait(_FLUSH_SECONDS)

    def close(self, patience: float = 0) -> None:
        """Sends None, which asks the child to end, and after `patience` seconds kills it and what it started."""
        self._outbox.put(None)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while (message := self._outbox.get()) is not None:
                if isinstance(message, threading.Event):
                    message.set()
                else:
                    self._connection.send(message)
            self._connection.send(None)

    def _read(self, deliver: Callable[[Any], None]) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                deliver(self._connection.recv())
        deliver(Exited(self._process.wait()))


def connect() -> Connection:
    """Returns the child's end of the connection."""
    collect_garbage_rarely()
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    return Connection(descriptor)


def die_with_parent() -> None:
    """Has Linux kill this process when its parent dies. No thread could: a runaway scorer may hold the GIL."""
    parent_death()()


def parent_death() -> Callable[[], object]:
    """Returns a `die_with_parent` for use between a fork and an exec, where loading a library could deadlock."""
    if sys.platform != "linux":
        return lambda: None
    set_parent_death_signal = 1
    return functools.partial(ctypes.CDLL(None).prctl, set_parent_death_signal, signal.SIGKILL)
