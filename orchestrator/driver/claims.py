"""The leases that this run holds, and the jobs that wait for another run's."""

from evalsweep.orchestrator.plan.jobs import Job
from evalsweep.orchestrator.store import leases
from evalsweep.orchestrator.store.database import Database


class Claims:
    def __init__(self, database: Database, run_id: int) -> None:
        self._database = database
        self._run_id = run_id
        self._held: dict[int, leases.Keys] = {}
        self.waiting: dict[int, leases.Keys] = {}

    def take(self, number: int, job: Job) -> str | None:
        """Returns who has the job, if another run does. `freed` then tells when to try again."""
        keys = job.fingerprint, job.engine.key
        holder = leases.take(self._database, self._run_id, keys)
        (self.waiting if holder else self._held)[number] = keys
        return holder

    def release(self, number: int) -> None:
        # Copies of one checkpoint share a lease.
        if (keys := self._held.pop(number, None)) and keys not in self._held.values():
            leases.release(self._database, self._run_id, keys)

    def freed(self) -> list[int]:
        held = leases.held_by_others(self._database, self._run_id) if self.waiting else set()
        freed = [number for number, keys in self.waiting.items() if keys not in held]
        for number in freed:
            del self.waiting[number]
        return freed
