"""Decides, when an engine is lost, whether a request, the checkpoint, the worker or the batch's size is to blame."""

from collections import Counter, defaultdict
from enum import Enum, auto
from typing import NamedTuple

from evalsweep.orchestrator.scheduler.scheduler import PendingRequest, Scheduler
from evalsweep.workers.errors import Shortage

LOAD_ATTEMPTS = 3
MEMORY_RETRIES = 4
_WORKER_CRASHES = 3
_CRASHES_UNANSWERED, _CRASHES_ANSWERED = 5, 12
"""In a row, before a job is given up. One that has had responses is likelier to have only a few bad requests."""


class Verdict(Enum):
    retry = auto()
    bench = auto()
    """Others take the job, and the worker takes no more until it is pardoned."""
    give_up = auto()


class MemoryPlan(NamedTuple):
    """How an engine differs from the usual one, after running out of memory. `Settings` explains the fields."""

    shrink: int = 0
    headroom: int = 0
    retries: int = 0

    def after(self, shortage: Shortage) -> "MemoryPlan":
        shrink, headroom = {
            # vLLM gives its cache all that a smaller batch frees, which alone would leave no more to spare.
            "work": (1, 1),
            # The cache gets what the batch leaves of vLLM's share.
            "cache": (1, -1),
            # The batch has no part in this.
            "taken": (0, 4),
        }[shortage]
        return MemoryPlan(self.shrink + shrink, self.headroom + headroom, self.retries + 1)


class Recovery:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.crashes: Counter[int] = Counter()
        """Per job, since it last had a response."""
        self._worker_crashes: Counter[int] = Counter()
        self._attempts: Counter[int] = Counter()
        self.failed_on: dict[int, set[str | None]] = defaultdict(set)
        """Per job, the nodes that could not take it."""
        self.nodes = 1
        self._answered: set[int] = set()
        self._benched: dict[int, list[int]] = defaultdict(list)
        """By the job that they failed on."""
        self.memory_plans: dict[str, MemoryPlan] = defaultdict(MemoryPlan)
        """There is one for each kin of checkpoints."""

    def loaded(self, job: int) -> None:
        del self._attempts[job]

    def progressed(self, job: int, worker: int) -> None:
        self._answered.add(job)
        del self.crashes[job], self._worker_crashes[worker]

    def lacked_memory(self, kin: str, tried: MemoryPlan, shortage: Shortage) -> bool:
        """Returns whether there is another plan to try. Workers that fail together change it once."""
        if tried.retries < MEMORY_RETRIES and tried == self.memory_plans[kin]:
            self.memory_plans[kin] = tried.after(shortage)
        return tried.retries < MEMORY_RETRIES

    def crashed(self, job: int, worker: int) -> tuple[Verdict, list[PendingRequest]]:
        """For an engine that died or hung at work. Also returns the request that is given up, if any."""
        convicted = self._scheduler.crashed(worker)
        self.crashes[job] += 1
        self._worker_crashes[worker] += 1
        if self.crashes[job] >= (_CRASHES_ANSWERED if job in self._answered else _CRASHES_UNANSWERED):
            return Verdict.give_up, convicted
        return self._bench(job, worker) if self._worker_crashes[worker] >= _WORKER_CRASHES else Verdict.retry, convicted

    def could_not_take(self, job: int, worker: int, node: str | None, attempts: int = LOAD_ATTEMPTS) -> Verdict:
        """For a load or a hashing that failed. A worker without its GPU or its mount would fail every job in turn.

        Workers that fail side by side make one attempt, and no node alone has a job given up.
        """
        self.failed_on[job].add(node)
        if not self._scheduler.is_attended(job):
            self._attempts[job] += 1
            has_second_opinion = len(self.failed_on[job]) >= min(2, self.nodes) or self._scheduler.available < 2
            if self._attempts[job] >= attempts and has_second_opinion:
                return Verdict.give_up
        return self._bench(job, worker)

    def failed(self, job: int) -> None:
        """The job had a fault of its own, which clears the workers that it felled."""
        for worker in self._benched.pop(job, []):
            self._scheduler.resume(worker)
            del self._worker_crashes[worker]

    def pardon(self) -> None:
        for job in list(self._benched):
            self.failed(job)

    def _bench(self, job: int, worker: int) -> Verdict:
        if self._scheduler.available < 2:
            return Verdict.retry
        self._benched[job].append(worker)
        self._scheduler.suspend(worker)
        return Verdict.bench
