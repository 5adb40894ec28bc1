"""Speaks for the driver to the pool process, which is started only when something needs it."""

import contextlib
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from evalsweep.tasks.errors import InputError
from evalsweep.workers import messages
from evalsweep.workers.checkpoint.hashing import hash_checkpoint, release_fetched
from evalsweep.workers.process.child import Child, Exited

_STOP_SECONDS = 8
_PAUSES = (2, 10, 30)
"""Ray gives its parts 30 s to start, which a busy machine can miss. It is tried again after each of these."""
_START_SECONDS = (60, 120, 240, 480)
"""Each start of our own Ray gets this long, since some steps of `ray.init` wait for a stalled head without a limit."""


class Cluster:
    def __init__(
        self,
        address: str | None,
        workers: int | None,
        deadlines: messages.Deadlines,
        log: Path,
        deliver: Callable[[Any], None],
        patience: float,
    ) -> None:
        """`patience` is how long to wait for a cluster's first node."""
        self._patience = patience
        self.address = address
        self._workers = workers
        self._deadlines = deadlines
        self._gpus_each = 0
        self._usual_workers: int | None = None
        self._lock = threading.Lock()
        self._log = log
        self._deliver = deliver
        self._pool: Child | None = None
        self._starts = 0
        self._overdue_start: int | None = None
        self._unanswered: list[object] | None = []
        """Until the pool first answers, this has all that it was sent, for the pool that may take its place."""
        self._arranged = False
        self._demand = 0
        self._warming: str | None = None
        self._survey: Future[messages.Surveyed] = Future()
        self._notice_of_survey: Callable[[str], None] | None = None
        self._closed = threading.Event()
        self.to_helpers: Callable[[messages.HelperStarted | messages.ErrandDone | None], None] = lambda _: None
        """It is given the events of helpers, and None when the pool has ended."""

    def survey(self, notice: Callable[[str], None] = lambda _: None) -> messages.Surveyed:
        """Asks the cluster's own nodes. If it has none yet, `notice` is told why this waits."""
        if not self._survey.done():
            self._notice_of_survey = functools.cache(notice)
            self._tell(messages.Survey())
        return self._survey.result()

    def plan_workers(self, gpus_each: int, workers: int | None = None) -> None:
        """Takes effect with the first command that needs a worker, and cannot be changed after it."""
        self._gpus_each, self._usual_workers = gpus_each, workers

    def warm(self, engine: str) -> None:
        self._warming = engine
        self.send(messages.Warm(0, engine))

    def demand(self, workers: int) -> None:
        """Says how many more workers there is work for. Only a joined cluster can have an autoscaler to tell."""
        if self.address and workers != self._demand and (pool := self._pool):
            self._demand = workers
            pool.send(messages.Demand(workers))

    def send(self, command: messages.Command) -> None:
        if isinstance(command, messages.Hash) and self.address is None:
            # Every worker is on this machine, and a checkpoint that turns out to be known needs no Ray.
            threading.Thread(target=hash_checkpoint, args=(command, self._deliver, self._closed), daemon=True).start()
            return
        if not self._arranged:
            self._tell(messages.Arrange(self._workers or self._usual_workers, self._gpus_each, self._deadlines))
            self._arranged = True
        self._tell(command)

    def tell_helpers(self, message: messages.StartHelpers | messages.Errand | messages.EndHelper) -> None:
        with contextlib.suppress(InputError):  # The run has ended.
            self._tell(message)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            pool, self._pool = self._pool, None
        if pool:
            pool.close(_STOP_SECONDS)
        release_fetched()

    def _tell(self, message: object) -> None:
        with self._lock:
            if self._pool is None:
                if self._closed.is_set():
                    raise InputError("the run has ended.")
                self._pool = self._start_pool()
            if self._unanswered is not None:
                self._unanswered.append(message)
            self._pool.send(message)

    def _start_pool(self) -> Child:
        self._starts += 1
        pool = Child("evalsweep.workers.pool", self._log, functools.partial(self._receive, self._starts), {})
        for message in (messages.Connect(self.address, self._patience), *(self._unanswered or ())):
            pool.send(message)
        if not self.address:
            threading.Thread(target=self._end_if_overdue, args=(self._starts, pool), daemon=True).start()
        return pool

    def _end_if_overdue(self, start: int, pool: Child) -> None:
        """Ends a pool that has not answered in time. Its exit is then handled like that of any failed start."""
        if self._closed.wait(_START_SECONDS[start - 1]):
            return
        with self._lock:
            if self._unanswered is None or start < self._starts:
                return
            self._overdue_start = start
        pool.close(_STOP_SECONDS)

    def _start_again(self) -> bool:
        """Replaces a pool whose own Ray did not come up. Returns False if that is not what failed, or did too often."""
        if self.address or self._unanswered is None or self._starts > len(_PAUSES) or not (failed := self._pool):
            return False
        pause = _PAUSES[self._starts - 1]
        self._deliver(
            messages.Notice(f"Ray did not start, as can happen on a busy machine; trying again in {pause} s.")
        )
        failed.close(_STOP_SECONDS)
        self._closed.wait(pause)
        with self._lock:
            if not self._closed.is_set():
                self._pool = self._start_pool()
        return True

    def _receive(self, start: int, event: messages.Event | Exited) -> None:
        has_failed = isinstance(event, Exited) or (isinstance(event, messages.PoolFailed) and not event.refused)
        with self._lock:
            is_overdue = start == self._overdue_start
            if start < self._starts or (is_overdue and not isinstance(event, Exited)):
                return
            if not has_failed and not isinstance(event, messages.Notice):
                self._unanswered = None
        if has_failed and self._start_again():
            return
        if isinstance(event, messages.HelperStarted | messages.ErrandDone):
            self.to_helpers(event)
            return
        if isinstance(event, Exited | messages.PoolFailed):
            self.to_helpers(None)
        if isinstance(event, Exited):
            cause = f"Ray did not start within {_START_SECONDS[start - 1]} s." if is_overdue else "Ray stopped."
            event = messages.PoolFailed(InputError(cause, f"See {self._log}, then run again to resume."), refused=False)
        if isinstance(event, messages.Arranged) and self._warming:
            for worker in range(1, event.workers):
                self.send(messages.Warm(worker, self._warming))
        # The driver's loop, which shows the other notices, may not have begun.
        if isinstance(event, messages.Notice) and self._notice_of_survey and not self._survey.done():
            self._notice_of_survey(event.text)
            return
        if isinstance(event, messages.Surveyed):
            self._survey.set_result(event)
            return
        if isinstance(event, messages.PoolFailed) and not self._survey.done():
            self._survey.set_exception(event.error)
        self._deliver(event)
