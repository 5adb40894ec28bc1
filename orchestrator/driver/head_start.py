"""Hashes and loads a sweep's first checkpoint on the first worker, while tasks are still being prepared.

The driver's loop takes over whatever has been reached. If the engine is not the one that it wants, or was lost, the
loop starts another as though there had been none.
"""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.cluster import Cluster
from evalsweep.orchestrator.plan.jobs import Job
from evalsweep.orchestrator.store import responses
from evalsweep.orchestrator.store.database import Database
from evalsweep.tasks.errors import InputError
from evalsweep.workers import messages

WORKER = 0
_UNNUMBERED = -1


class HeadStart:
    def __init__(self, store: Path, since: int, deliver: Callable[[Any], None]) -> None:
        self._store = store
        self._since = since
        self._deliver = deliver
        self._lock = threading.RLock()
        self._job: Job | None = None
        self._hashing: list[messages.FileHashed | messages.Hashed] | None = None
        """It has the events of a hashing that the loop has not taken over."""
        self._number: int | None = None
        self._load: messages.Load | None = None
        self._has_ended = False
        self.load_sent_at = 0.0

    def begin(self, cluster: Cluster, job: Job) -> None:
        """`job` is a copy of the first job, whose engine is chosen by a guess at its longest request."""
        with self._lock:
            self._cluster, self._job = cluster, job
            job.digests = dict(job.digests)
            if job.hashed and not any(file.repo and not file.object for file in job.layout.weights.values()):
                self._start_load()
            else:
                self._hashing = []
                cluster.send(job.hash_command(_UNNUMBERED, WORKER))

    def receive(self, event: object) -> None:
        """Takes every event of the cluster, and passes on those that are not its own."""
        if not isinstance(event, messages.FileHashed | messages.Hashed) or event.job != _UNNUMBERED:
            self._deliver(event)
            return
        with self._lock:
            assert self._job
            if self._number is not None:
                self._deliver(dataclasses.replace(event, job=self._number))
            elif self._hashing is not None:
                self._hashing.append(event)
            if isinstance(event, messages.FileHashed):
                self._job.digests[event.name] = event.digest
            elif not event.fault and not self._has_ended:
                with contextlib.suppress(InputError):  # The loop will meet the same fault, and report it.
                    self._start_load()

    def end(self) -> None:
        """From now on the loop alone sends loads."""
        with self._lock:
            self._has_ended = True

    def hands_over_hashing(self, job: Job, number: int, worker: int) -> bool:
        """If this job is the one being hashed, delivers that hashing's events under its number, past ones too."""
        with self._lock:
            if self._hashing is None or not self._job or (worker, job.layout) != (WORKER, self._job.layout):
                return False
            for event in self._hashing:
                self._deliver(dataclasses.replace(event, job=number))
            self._hashing, self._number = None, number
            return True

    def hands_over_engine(self, wanted: messages.Load) -> bool:
        """Tells whether the worker already has this load, but for a window that may be larger. It says so only once."""
        if wanted.worker != WORKER or not (early := self._load):
            return False
        self._load = None
        settings = dataclasses.replace(wanted.settings, window=max(wanted.settings.window, early.settings.window))
        return dataclasses.replace(wanted, serial=early.serial, settings=settings) == early

    def _start_load(self) -> None:
        """Loads only weights that have no responses yet, which are therefore sure to be needed."""
        job = self._job
        assert job
        with contextlib.closing(Database(self._store)) as database:
            if responses.has_any(database, responses.Scope(*job.response_keys, self._since)):
                return
        settings = dataclasses.replace(job.engine.settings, worker=WORKER)
        self._load = messages.Load(WORKER, 0, job.engine.name, settings, job.layout.files, job.digests, swap=False)
        self.load_sent_at = time.monotonic()
        self._cluster.send(self._load)
