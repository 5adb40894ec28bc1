"""Runs a session's sweep until its trainer is done, or gone."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from evalsweep.orchestrator.api import Run
from evalsweep.orchestrator.driver.display import Display
from evalsweep.orchestrator.driver.loop import Driver, Supply
from evalsweep.orchestrator.plan.selection import Candidate
from evalsweep.orchestrator.scoring.scorer import WarmScorer
from evalsweep.orchestrator.session import messages
from evalsweep.orchestrator.session.reception import Reception, Surroundings
from evalsweep.orchestrator.session.submissions import Ledger
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.text import labelled
from evalsweep.tasks.errors import InputError
from evalsweep.workers.process import child

_POLL_SECONDS = 1


class _Forwarding(Display):
    """Passes notices and errors on to the trainer. Progress goes only to the log."""

    def __init__(self, reply: Callable[[object], None]) -> None:
        super().__init__(enabled=False)
        self._reply = reply

    def notice(self, text: str) -> None:
        super().notice(text)
        self._reply(messages.Said(labelled("notice", text)))

    def problem(self, text: str) -> None:
        super().problem(text)
        self._reply(messages.Said(labelled("error", text)))


class SessionRun(Run):
    takes_submissions = True

    def __init__(self, begin: messages.Begin, reply: Callable[[object], None]) -> None:
        super().__init__(begin.sweep, begin.store, _Forwarding(reply), force=False)
        if "idle_release" not in begin.sweep.model_fields_set:
            self._sweep = begin.sweep.model_copy(update={"idle_release": math.inf})
        self._log = begin.log
        self._begin = begin
        self._reply = reply
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._ledger: Ledger | None = None

    def listen(self, connection: Connection, trainer: int) -> None:
        """Passes on what the trainer says, and stops the run when it is gone. A fork of it may hold the pipe open."""
        with contextlib.suppress(EOFError, OSError):
            while connection.poll() or os.getppid() == trainer:
                if not connection.poll(_POLL_SECONDS):
                    continue
                if (message := connection.recv()) is None:
                    break
                self._inbox.put(message)
                self._events.put(None)
        self._signals.cancel()

    def record_last_submissions(self) -> None:
        """Enters in the store those that came while the run was ending, so that the next one finds them."""
        if self._ledger:
            with contextlib.suppress(InputError), contextlib.closing(Database(self._store)) as database:
                self._ledger.close(database, [self._inbox.get() for _ in range(self._inbox.qsize())])

    def _compute(self, candidates: list[Candidate]) -> None:
        self._process.submit(WarmScorer())
        self._drive(candidates, None)

    def _start_intake(self, candidates: list[Candidate], run_id: int, driver: Driver) -> Supply:
        self._ledger = Ledger(run_id, self._spec, self._selection, self._begin.start_step)
        parts = self._database, driver, self._selection, self._problems, self._display, self._events.put
        reception = Reception(
            Surroundings(self._begin, *parts, self._intake_planner, self._reply),
            self._ledger,
            self._inbox,
            self._intake(candidates, run_id),
        )
        self._resources.callback(reception.close)
        self._reply(messages.Ready(list(self._selection.known_paths)))
        return reception


def _send(connection: Connection, lock: threading.Lock, message: object) -> None:
    with lock, contextlib.suppress(OSError):  # The trainer may be gone.
        connection.send(message)


def main() -> None:
    trainer, connection = os.getppid(), child.connect()
    reply = functools.partial(_send, connection, threading.Lock())
    run = SessionRun(connection.recv(), reply)
    threading.Thread(target=run.listen, args=(connection, trainer), daemon=True).start()
    try:
        reply(messages.Ended(run.execute("run")[0]))
    except InputError as error:
        reply(messages.Ended(error))
    finally:
        run.record_last_submissions()


if __name__ == "__main__":
    main()
