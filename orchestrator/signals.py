"""Turns Ctrl-C, SIGTERM, a batch scheduler's SIGUSR1 and `evalsweep cancel` into an orderly stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


class Interrupted(BaseException):
    pass


class Signals:
    """A signal raises `Interrupted`, until `defer` is called. After that it is only noted, so that no save is cut."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._is_cancelled = False
        self._thread: int | None = None
        self._wake: Callable[[], None] | None = None

    @property
    def from_outside(self) -> int | None:
        """Returns the signal that the process has been sent. A cancellation is for the run alone, and is none."""
        return None if self._is_cancelled else self.received

    def defer(self, wake: Callable[[], None]) -> None:
        self._wake = wake

    def cancel(self) -> None:
        """Stops the run as Ctrl-C does. Any thread may call it, within `handled`."""
        if self.received:
            return
        self._is_cancelled = True
        if self._thread and not self._wake:
            signal.pthread_kill(self._thread, signal.SIGINT)  # Only a signal ends a wait for a task's preparation.
            return
        self.received = signal.SIGINT
        if self._wake:
            self._wake()

    @contextlib.contextmanager
    def handled(self) -> Iterator[None]:
        before: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
            before = {number: signal.signal(number, self._handle) for number in numbers}
            self._thread = threading.get_ident()
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _: object) -> None:
        first = self.received is None
        self.received = self.received or number
        if self._wake:
            self._wake()
        elif first:
            raise Interrupted
