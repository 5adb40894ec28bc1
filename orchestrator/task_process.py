"""Runs what needs lm-eval or a tokenizer in a process of its own, which can be killed and never holds up the driver.

This is the driver's side. `task_server.py` is the process, and `helpers.py` takes waiting calls to other nodes.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal, Protocol, TypeVar

from evalsweep.orchestrator import task_server
from evalsweep.orchestrator.forks import CallFailed, ForkedCall, Note
from evalsweep.tasks.errors import summarise
from evalsweep.workers.process import child

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

MOST_PARALLEL = 16
"""Each fork may hold a task's data, so a machine with hundreds of cores does not get as many."""

_Kind = Literal["here", "portable", "alone"]


class Call(Protocol[T_co]):
    """This is work that can be pickled, and is done in the task process itself, one call at a time."""

    def run(self) -> T_co: ...


class Reply(Future[T]):
    def __init__(self) -> None:
        super().__init__()
        self.note: Future[Any] = Future()
        """It gets what the call has told before its end, if it tells anything."""


@dataclass(frozen=True, slots=True)
class Submitted:
    number: int
    call: Any
    reply: Reply[Any] = field(default_factory=Reply)
    time: float = field(default_factory=time.monotonic)


@dataclass(frozen=True, slots=True)
class Line:
    """This is the driver's end of a call that goes on asking and listening."""

    number: int
    send: Callable[[Any], None]
    close: Callable[[], None]
    """It ends the call, if that has not ended."""


class TaskProcess:
    """Begins calls in order, up to `parallel` at once. The process starts with the first, and again if it has died."""

    def __init__(self, log: Path, *, trust_remote_code: bool, parallel: int = 1) -> None:
        self.log = log
        self._env = {"HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1", "DISABLE_MULTIPROC": "1"}
        # A task that goes through a set must do so in the same order in every run.
        self._env["PYTHONHASHSEED"] = "0"
        if not trust_remote_code:
            # Some tasks take their metric from `evaluate`, which downloads its code from the hub.
            self._env["HF_EVALUATE_OFFLINE"] = "1"
        self._numbers = itertools.count()
        self._waiting: dict[_Kind, deque[Submitted]] = {"here": deque(), "portable": deque(), "alone": deque()}
        self._one_runs_alone = False
        self._child: child.Child | None = None
        self._listeners: dict[int, Callable[[Any], None]] = {}
        """Each call that the present process has been sent gets its messages through one of these."""
        self._closed = False
        self._lock = threading.RLock()
        self._has_call, self._has_portable_call = threading.Condition(self._lock), threading.Condition(self._lock)
        self._free = min(parallel, MOST_PARALLEL)
        for _ in range(self._free):
            threading.Thread(target=self._serve, daemon=True).start()

    def submit(self, call: Call[T] | ForkedCall[T]) -> Reply[T]:
        kind: _Kind = "portable" if getattr(call, "is_portable", False) else "here"
        with self._lock:
            submitted = Submitted(next(self._numbers), call)
            if self._closed:
                submitted.reply.set_exception(CallFailed("the run has ended"))
                return submitted.reply
            self._waiting["alone" if getattr(call, "runs_alone", False) else kind].append(submitted)
            self._has_call.notify()
            if len(self._waiting["portable"]) > self._free:
                self._has_portable_call.notify()
        return submitted.reply

    def open(self, call: ForkedCall[Any], deliver: Callable[[int, Any], None]) -> Line:
        """Begins the call at once, beside the others, since it mostly waits.

        `deliver` gets the line's number with each `Note`, and last with the result or the exception.
        """
        number = next(self._numbers)

        def listen(message: Any) -> None:
            if isinstance(message, child.Exited):
                deliver(number, CallFailed(f"its process died with status {message.status}"))
            elif not isinstance(message, task_server.Begun):
                deliver(number, message)

        def send(content: Any) -> None:
            with self._lock:
                if self._child and number in self._listeners:
                    self._child.send((number, task_server.Told(content)))

        def close() -> None:
            with self._lock:
                send(None)
                self._listeners.pop(number, None)

        try:
            self._start(number, call, listen)
        except CallFailed as error:
            deliver(number, error)
        return Line(number, send, close)

    def backlog_seconds(self) -> float:
        """Returns how long the first call that another node could take has waited."""
        with self._lock:
            return time.monotonic() - waiting[0].time if (waiting := self._waiting["portable"]) else 0

    def lend(self, patience: float) -> Submitted | None:
        """Waits for a call that another node can take. The caller settles its reply, or calls `take_back`."""
        with self._lock:
            waiting = self._waiting["portable"]
            self._has_portable_call.wait_for(lambda: self._closed or waiting, patience)
            return waiting.popleft() if waiting and not self._closed else None

    def take_back(self, submitted: Submitted) -> None:
        with self._lock:
            self._waiting["here"].appendleft(submitted)
            self._has_call.notify()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._child:
                self._child.close()
            self._has_call.notify_all()
            self._has_portable_call.notify_all()

    def _serve(self) -> None:
        while taken := self._take():
            kind, submitted = taken
            try:
                submitted.reply.set_result(self._run(submitted))
            except Exception as error:
                submitted.reply.set_exception(error)
            with self._lock:
                self._free += 1
                if kind == "alone":
                    self._one_runs_alone = False
                    self._has_call.notify()

    def _take(self) -> tuple[_Kind, Submitted] | None:
        def ready() -> list[_Kind]:
            return [
                kind
                for kind, calls in self._waiting.items()
                if calls and not (kind == "alone" and self._one_runs_alone)
            ]

        with self._lock:
            self._has_call.wait_for(lambda: self._closed or ready())
            if not (kinds := ready()):
                return None
            kind = min(kinds, key=lambda kind: self._waiting[kind][0].number)
            self._one_runs_alone |= kind == "alone"
            self._free -= 1
            return kind, self._waiting[kind].popleft()

    def _run(self, submitted: Submitted) -> Any:
        messages = self._send(submitted)
        if isinstance(message := messages.get(), child.Exited):
            # It died before it began the call, perhaps long ago, so the call is not to blame.
            messages = self._send(submitted)
            message = messages.get()
        while isinstance(message, task_server.Begun | Note):
            if isinstance(message, Note):
                submitted.reply.note.set_result(message.content)
            message = messages.get()
        with self._lock:
            self._listeners.pop(submitted.number, None)
        if isinstance(message, child.Exited):
            raise CallFailed(f"its process died with status {message.status}")
        if isinstance(message, Exception):
            raise message
        return message

    def _send(self, submitted: Submitted) -> SimpleQueue[Any]:
        messages = SimpleQueue[Any]()
        self._start(submitted.number, submitted.call, messages.put)
        return messages

    def _start(self, number: int, call: Any, listen: Callable[[Any], None]) -> None:
        with self._lock:
            if self._closed:
                raise CallFailed("the run has ended")
            try:
                self._child = self._child or child.Child(task_server.__name__, self.log, self._receive, self._env)
            except OSError as error:
                raise CallFailed(summarise(error)) from None
            self._listeners[number] = listen
            self._child.send((number, call))

    def _receive(self, message: tuple[int, Any] | child.Exited) -> None:
        with self._lock:
            if isinstance(message, child.Exited):
                self._child = None
                while self._listeners:
                    self._listeners.popitem()[1](message)
            elif listen := self._listeners.get(message[0]):
                listen(message[1])
