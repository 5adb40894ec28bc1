"""A run's jobs from their admission to their end, when their leases and staged copies are given up."""

from evalsweep.orchestrator.checkpoints.discovery import Checkpoint
from evalsweep.orchestrator.driver.claims import Claims
from evalsweep.orchestrator.driver.progress import Tally
from evalsweep.orchestrator.outcome import Problems
from evalsweep.orchestrator.plan.jobs import Job, about
from evalsweep.orchestrator.scoring.recorder import Recorder
from evalsweep.orchestrator.store import sightings
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.watch import staging


class Roster:
    def __init__(self, database: Database, recorder: Recorder, tally: Tally, problems: Problems) -> None:
        self._database = database
        self._recorder = recorder
        self._tally = tally
        self._problems = problems
        self._closed: set[int] = set()
        """Of which some task may still be being scored."""
        self._unfinished: dict[tuple[str, str], set[int]] = {}
        """By the checkpoint's names."""
        self._faults: dict[int, str] = {}
        self._replaced: set[int] = set()
        self.jobs: list[Job] = []
        self.active: set[int] = set()
        """Those that are not closed."""
        self.claims = Claims(database, tally.run_id)

    def admit(self, job: Job, replaces: Job | None) -> int:
        """A job `replaces` that of the files which the checkpoint had before."""
        number = len(self.jobs)
        self.jobs.append(job)
        self.active.add(number)
        unfinished = self._unfinished.setdefault((job.checkpoint.model, job.checkpoint.name), set())
        unfinished.add(number)
        if replaces:
            self._replaced.add(old := self.jobs.index(replaces))
            self._problems.withdraw(self._faults.pop(old, ""))
            unfinished.discard(old)
            self._recorder.successors[replaces] = job
        self._tally.admitted(job)
        return number

    def fail(self, number: int, reason: str, *, of_input: bool) -> None:
        self._tally.abandoned(number)
        if number not in self._replaced:
            self._faults[number] = about(self.jobs[number].checkpoint, reason)
            self._problems.add(self._faults[number], of_input=of_input)

    def close(self, number: int) -> None:
        self.active.discard(number)
        self._closed.add(number)
        self._tally.closed(number)

    def settle(self) -> None:
        """End the closed jobs whose scoring is over. Before that, another run would score them a second time."""
        done: list[Checkpoint] = []
        for number in [own for own in self._closed if self.jobs[own] not in self._recorder.scoring]:
            job = self.jobs[number]
            self._closed.remove(number)
            self.claims.release(number)
            if self._recorder.has_all(job) or number in self._replaced:
                unfinished = self._unfinished[job.checkpoint.model, job.checkpoint.name]
                unfinished.discard(number)
                if all(self.jobs[other].checkpoint.copy != job.checkpoint.copy for other in unfinished):
                    staging.unstage(self._database, job)
                done += [] if unfinished else [job.checkpoint]
        sightings.finish(self._database, done)
