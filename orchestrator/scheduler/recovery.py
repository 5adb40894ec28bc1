"""Decides, when an engine is lost, whether a request, the checkpoint, the worker or the batch's size is to blame."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from evalsweep.orchestrator.scheduler.scheduler import Scheduler
from evalsweep.workers.errors import Shortage

LOAD_ATTEMPTS = 3
MEMORY_RETRIES = 4
_WORKER_CRASHES = 3
_CRASHES_UNANSWERED, _CRASHES_ANSWERED = 5, 12
"""After so many in a row a job is given up.

One that has had responses is likelier to have only a few bad requests.
"""


class Verdict(Enum):
    retry = auto()
    suspend = auto()
    """Others take the job, and the worker takes no more until it is resumed."""
    give_up = auto()


class MemoryPlan(NamedTuple):
    """It says how an engine differs from the usual one after running out of memory. `Settings` explains the fields."""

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


@dataclass(slots=True)
class JobFaults:
    """This is the record of what has gone wrong with one job."""

    job: int
    crashes: int = 0
    """It counts those since the job's last response."""
    load_attempts: int = 0
    """It counts those that failed since the job was last loaded."""
    failed_nodes: set[str | None] = field(default_factory=set)
    has_answered: bool = False


class Recovery:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._worker_crashes: Counter[int] = Counter()
        self._suspended_by_job: dict[int, list[int]] = defaultdict(list)
        self.memory_plans: dict[str, MemoryPlan] = defaultdict(MemoryPlan)
        """Checkpoints that differ only in their weights share a plan, under their `Job.setup_key`."""

    def progressed(self, faults: JobFaults, worker: int) -> None:
        faults.has_answered = True
        faults.crashes = 0
        del self._worker_crashes[worker]

    def lacked_memory(self, setup_key: str, tried: MemoryPlan, shortage: Shortage) -> bool:
        """Returns whether there is another plan to try. Workers that fail together change it once."""
        if tried.retries < MEMORY_RETRIES and tried == self.memory_plans[setup_key]:
            self.memory_plans[setup_key] = tried.after(shortage)
        return tried.retries < MEMORY_RETRIES

    def crashed(self, faults: JobFaults, worker: int) -> tuple[Verdict, list[int]]:
        """Judges an engine that died or hung at work. Also returns the request that is given up, if any."""
        blamed = self._scheduler.crashed(worker)
        faults.crashes += 1
        self._worker_crashes[worker] += 1
        if faults.crashes >= (_CRASHES_ANSWERED if faults.has_answered else _CRASHES_UNANSWERED):
            return Verdict.give_up, blamed
        if self._worker_crashes[worker] >= _WORKER_CRASHES:
            return self._suspend(faults.job, worker), blamed
        return Verdict.retry, blamed

    def could_not_take(
        self, faults: JobFaults, worker: int, node: str | None, attempts: int = LOAD_ATTEMPTS
    ) -> Verdict:
        """Judges a load or a hashing that failed. A worker without its GPU or its mount would fail every job in turn.

        Workers that fail side by side make one attempt, and no node alone has a job given up.
        """
        scheduler = self._scheduler
        faults.failed_nodes.add(node)
        if not scheduler.is_loading_or_loaded(faults.job):
            faults.load_attempts += 1
            has_second_opinion = len(faults.failed_nodes) >= min(2, scheduler.nodes) or scheduler.available < 2
            if faults.load_attempts >= attempts and has_second_opinion:
                return Verdict.give_up
        return self._suspend(faults.job, worker)

    def resume_workers(self, job: int) -> None:
        """Resumes the workers that failed on this job, since the fault has turned out to be the job's."""
        for worker in self._suspended_by_job.pop(job, []):
            self._scheduler.resume(worker)
            del self._worker_crashes[worker]

    def resume_all_workers(self) -> None:
        for job in list(self._suspended_by_job):
            self.resume_workers(job)

    def _suspend(self, job: int, worker: int) -> Verdict:
        if self._scheduler.available < 2:
            return Verdict.retry
        self._suspended_by_job[job].append(worker)
        self._scheduler.suspend(worker)
        return Verdict.suspend
