"""Keeps track of the workers: where each runs, what it has loaded, and how long it has been idle."""

import dataclasses
import itertools
import os
import re
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.cluster import Cluster
from evalsweep.orchestrator.driver.head_start import HeadStart
from evalsweep.orchestrator.driver.jobs import ActiveJobs, JobState
from evalsweep.orchestrator.driver.progress import Progress
from evalsweep.orchestrator.outcome import Wait
from evalsweep.orchestrator.plan.jobs import Job
from evalsweep.orchestrator.scheduler.recovery import MemoryPlan
from evalsweep.orchestrator.scheduler.scheduler import Scheduler
from evalsweep.orchestrator.text import without_colour
from evalsweep.workers import messages

_TAIL_BYTES = 1 << 20
_TAIL_LINES = 10


@dataclass(slots=True)
class WorkerState:
    node: str | None = None
    pid: int | None = None
    serial: int | None = None
    """It is the serial number of the worker's latest load."""
    setup_key: str | None = None
    swap_key: str | None = None
    """Its engine can take the weights of any job that has this `Job.swap_key`."""
    memory: MemoryPlan = field(default_factory=MemoryPlan)
    held_since: float | None = None
    """It has held its devices since its first load, at this time."""
    idle_since: float | None = None
    load_sent_at: float = 0


class WorkerStates:
    def __init__(
        self,
        cluster: Cluster,
        scheduler: Scheduler,
        jobs: ActiveJobs,
        progress: Progress,
        head_start: HeadStart,
        *,
        swap: bool,
    ) -> None:
        self._cluster = cluster
        self._scheduler = scheduler
        self._jobs = jobs
        self._progress = progress
        self._head_start = head_start
        self._swap = swap
        self._states: dict[int, WorkerState] = {}
        self._serials = itertools.count(1)
        self._seconds_of_lost = 0.0
        self._without_job: Counter[Wait] = Counter()
        self._counted_at = time.monotonic()

    def __getitem__(self, worker: int) -> WorkerState:
        return self._states[worker]

    @property
    def any_has_started(self) -> bool:
        return any(state.pid for state in self._states.values())

    @property
    def held_seconds(self) -> float:
        now = time.monotonic()
        return self._seconds_of_lost + sum(
            now - state.held_since for state in self._states.values() if state.held_since
        )

    def rows(self) -> list[dict[str, Any]]:
        """Returns the started workers as `evalsweep status` lists them."""
        rows = []
        for worker, state in sorted(self._states.items()):
            if state.pid:
                number = self._scheduler.job_of(worker)
                checkpoint = None if number is None else self._jobs[number].label
                rows.append({"node": state.node, "pid": state.pid, "checkpoint": checkpoint})
        return rows

    def started(self, event: messages.Started) -> None:
        self._scheduler.grow(event.worker + 1)
        self._scheduler.arrived(event.worker)
        state = self._states.setdefault(event.worker, WorkerState())
        state.node = event.node
        state.pid = event.pid
        self._progress.started(event)

    def load(self, worker: int, job: Job, memory: MemoryPlan) -> None:
        state = self._states.setdefault(worker, WorkerState())
        swap = self._swap and job.swap_key is not None and (state.swap_key, state.memory) == (job.swap_key, memory)
        if self._swap and state.setup_key == job.setup_key and (obstacle := job.swap_obstacle):
            self._progress.fell_back("weight_swap", job.checkpoint.label, obstacle)
        state.serial = next(self._serials)
        state.setup_key = job.setup_key
        state.swap_key = job.swap_key
        state.memory = memory
        settings = dataclasses.replace(
            job.engine.settings, shrink=memory.shrink, headroom=memory.headroom, worker=worker
        )
        load = messages.Load(worker, state.serial, job.engine.name, settings, job.layout.files, job.digests, swap)
        keep = self._head_start.hands_over_engine(load)
        state.load_sent_at = self._head_start.load_sent_at if keep else time.monotonic()
        state.held_since = state.held_since or state.load_sent_at
        self._cluster.send(dataclasses.replace(load, keep=keep))

    def loaded(self, event: messages.Loaded) -> None:
        waited = time.monotonic() - self._states[event.worker].load_sent_at - event.seconds - event.kept_seconds
        self._progress.waited("requests" if event.swapped else "starting", max(0, waited))
        self._progress.waited("preparing", event.kept_seconds)

    def count_waits(self) -> None:
        """Books the time since the last call for the workers that held their devices without a job."""
        now = time.monotonic()
        for cause, workers in self._without_job.items():
            self._progress.waited(cause, workers * (now - self._counted_at))
        causes = (self._scheduler.waits_for(worker) for worker, state in self._states.items() if state.held_since)
        self._without_job, self._counted_at = Counter(filter(None, causes)), now

    def job_of(self, event: messages.Loaded | messages.Output | messages.Lost) -> JobState | None:
        """Returns the job that the event is about, or None for a late event of an engine that is no longer wanted."""
        state = self._states.get(event.worker)
        number = self._scheduler.job_of(event.worker) if state and state.serial == event.serial else None
        return None if number is None else self._jobs[number]

    def forget(self, worker: int, serial: int | None = None) -> None:
        """Forgets a worker that has ended, unless it has been sent a newer load than this one, which starts another."""
        state = self._states.get(worker)
        if state and serial in (None, state.serial):
            del self._states[worker]
            if state.held_since:
                self._seconds_of_lost += time.monotonic() - state.held_since

    def forbid_swaps_from(self, job: int) -> None:
        """Engines that still hold the requests of a job that is given up must not be given other weights."""
        for worker, state in self._states.items():
            if self._scheduler.job_of(worker) == job:
                state.swap_key = None

    def release_idle(self, after_seconds: float) -> None:
        now = time.monotonic()
        for worker, state in list(self._states.items()):
            state.idle_since = (state.idle_since or now) if self._scheduler.is_idle(worker) else None
            if state.idle_since and now - state.idle_since >= after_seconds:
                self._cluster.send(messages.Release(worker))
                self.forget(worker)

    def last_log_lines(self, worker: int, log: Path) -> list[str]:
        # Ray puts the worker's process id before each line that it copies to the log.
        line_of_worker = re.compile(rf"\(\w+ pid={self._states[worker].pid}[,)]\S*( ip=\S+)? (.*\S)")
        try:
            with log.open("rb") as stream:
                stream.seek(max(0, stream.seek(0, os.SEEK_END) - _TAIL_BYTES))
                text = without_colour(stream.read().decode(errors="replace"))
        except OSError:
            return []
        return [match[2][:200] for match in line_of_worker.finditer(text)][-_TAIL_LINES:]
