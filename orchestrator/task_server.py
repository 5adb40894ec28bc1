"""This is the task process. It runs plain calls itself, gives each `ForkedCall` a fork, and passes the replies on.

It has one thread, so that it can fork safely. Its messages are pairs of a call's number and what has become of that.
"""

import contextlib
import time
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from evalsweep.orchestrator.forks import Fork, ForkedCall, Note, attempt
from evalsweep.workers.process import child

_SHORT_SECONDS = 1
"""After a longer call a new fork costs little, and frees the memory that the call took."""


class Begun:
    """It says that the process has the call."""


class Told(NamedTuple):
    """The driver sends this to a call that is running. Without content, it ends the call."""

    content: Any = None


class _Server:
    def __init__(self, driver: Connection) -> None:
        self._driver = driver
        self._busy: dict[Fork, int] = {}
        self._spare: list[Fork] = []

    def serve(self) -> None:
        while True:
            limits = [left for fork in self._busy if (left := fork.seconds_left) is not None]
            connections = [self._driver, *(fork.connection for fork in (*self._busy, *self._spare))]
            ready = wait(connections, min(limits, default=None))
            for fork in [fork for fork in self._spare if fork.connection in ready]:  # It has died.
                self._spare.remove(fork)
                fork.close()
            for fork in [fork for fork in self._busy if fork.connection in ready or fork.seconds_left == 0]:
                self._pass_on(fork)
            if self._driver in ready:
                if (message := self._driver.recv()) is None:
                    return
                number, content = message
                (self._tell if isinstance(content, Told) else self._begin)(number, content)

    def _tell(self, number: int, told: Told) -> None:
        for fork in [fork for fork in self._busy if self._busy[fork] == number]:
            if told.content is None:
                del self._busy[fork]
                fork.kill()
                fork.close()
            else:
                fork.send(told.content)

    def _begin(self, number: int, call: Any) -> None:
        self._driver.send((number, Begun()))
        if not isinstance(call, ForkedCall):
            self._driver.send((number, attempt(call.run)))
        elif isinstance(fork := attempt(lambda: self._fork_for(call)), Exception):
            self._driver.send((number, fork))
        else:
            self._busy[fork] = number

    def _fork_for(self, call: ForkedCall[Any]) -> Fork:
        call.before_fork()
        if not (self._spare and call.leaves_no_state):
            return Fork(call)
        (fork := self._spare.pop()).begin(call)
        return fork

    def _pass_on(self, fork: Fork) -> None:
        reply = fork.receive()
        if isinstance(reply, Note):
            self._driver.send((self._busy[fork], reply))
            return
        self._driver.send((self._busy.pop(fork), fork.call.after_fork(reply)))
        was_short = time.monotonic() - fork.began < _SHORT_SECONDS
        if fork.call.leaves_no_state and was_short and not isinstance(reply, Exception):
            self._spare.append(fork)
        else:
            fork.close()

    def close(self) -> None:
        for fork in (*self._busy, *self._spare):
            fork.close()


def main() -> None:
    child.die_with_parent()
    with contextlib.suppress(EOFError, OSError), contextlib.closing(_Server(child.connect())) as server:
        server.serve()


if __name__ == "__main__":
    # As `__main__`, this module's class would not be the one that the driver knows.
    from evalsweep.orchestrator.task_server import main as imported_main

    imported_main()
