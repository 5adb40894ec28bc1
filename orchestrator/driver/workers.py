"""The driver's view of its workers: what each has loaded, which are idle, and what each last wrote to the log."""

import dataclasses
import itertools
import os
import re
import time
from dataclasses import dataclass, field
from pathlib import Path

from evalsweep.orchestrator.cluster import Cluster
from evalsweep.orchestrator.driver.progress import Tally
from evalsweep.orchestrator.plan.jobs import Job
from evalsweep.orchestrator.scheduler.recovery import MemoryPlan
from evalsweep.orchestrator.scheduler.scheduler import Scheduler
from evalsweep.workers import messages

_TAIL_BYTES = 1 << 20
_TAIL_LINES = 10


@dataclass(slots=True)
class _Member:
    pid: int | None = None
    serial: int | None = None
    """Of its latest load."""
    family: str | None = None
    """What its engine could take the weights of."""
    kin: str | None = None
    memory: MemoryPlan = field(default_factory=MemoryPlan)
    idle_since: float | None = None


class Crew:
    def __init__(self, cluster: Cluster, scheduler: Scheduler, tally: Tally, *, swap: bool, idle: float) -> None:
        self._cluster = cluster
        self._scheduler = scheduler
        self._tally = tally
        self._swap = swap
        self._idle = idle
        self._members: dict[int, _Member] = {}
        self._serials = itertools.count(1)

    @property
    def has_started(self) -> bool:
        return any(member.pid for member in self._members.values())

    def started(self, event: messages.Started) -> None:
        self._scheduler.grow(event.worker + 1)
        self._scheduler.arrived(event.worker)
        self._members.setdefault(event.worker, _Member()).pid = event.pid
        self._tally.started(event)

    def load(self, worker: int, job: Job, memory: MemoryPlan) -> None:
        member = self._members.setdefault(worker, _Member())
        swap = self._swap and job.family is not None and (member.family, member.memory) == (job.family, memory)
        if self._swap and member.kin == job.kin and (obstacle := job.swap_obstacle):
            self._tally.fell_back("weight_swap", job.checkpoint.label, obstacle)
        member.serial, member.family, member.kin, member.memory = next(self._serials), job.family, job.kin, memory
        settings = dataclasses.replace(
            job.engine.settings, shrink=memory.shrink, headroom=memory.headroom, worker=worker
        )
        self._cluster.send(
            messages.Load(worker, member.serial, job.engine.name, settings, job.layout.files, job.digests, swap)
        )

    def job_of(self, event: messages.Loaded | messages.Output | messages.Lost) -> int | None:
        """None for a late event of an engine that is no longer wanted."""
        member = self._members.get(event.worker)
        return self._scheduler.job_of(event.worker) if member and member.serial == event.serial else None

    def memory_plan_of(self, worker: int) -> MemoryPlan:
        return self._members[worker].memory

    def lost(self, worker: int, serial: int | None = None) -> None:
        """Unless it has been sent a newer load than this one, which starts another engine."""
        if worker in self._members and serial in (None, self._members[worker].serial):
            del self._members[worker]
            self._tally.lost(worker)

    def abandon(self, job: int) -> None:
        """Engines that still hold its requests must not be given other weights."""
        for worker, member in self._members.items():
            if self._scheduler.job_of(worker) == job:
                member.family = None

    def release_idle(self) -> None:
        now = time.monotonic()
        for worker, member in list(self._members.items()):
            member.idle_since = (member.idle_since or now) if self._scheduler.is_idle(worker) else None
            if member.idle_since and now - member.idle_since >= self._idle:
                self._cluster.send(messages.Release(worker))
                self.lost(worker)

    def last_words(self, worker: int, log: Path) -> list[str]:
        """Ray puts the worker's process id before each line that it copies to the log."""
        own = re.compile(rf"\(\w+ pid={self._members[worker].pid}[,)]\S*( ip=\S+)? (.*\S)")
        try:
            with log.open("rb") as stream:
                stream.seek(max(0, stream.seek(0, os.SEEK_END) - _TAIL_BYTES))
                text = re.sub(r"\x1b\[[\d;]*m", "", stream.read().decode(errors="replace"))
        except OSError:
            return []
        return [match[2][:200] for match in own.finditer(text)][-_TAIL_LINES:]
