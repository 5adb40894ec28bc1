"""Keeps account of submitted checkpoints and of their copies, in the store too, so that no death loses one."""

import dataclasses
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.checkpoints.discovery import Checkpoint
from evalsweep.orchestrator.driver.jobs import JobState
from evalsweep.orchestrator.plan.jobs import Job
from evalsweep.orchestrator.plan.selection import Selection, renamed
from evalsweep.orchestrator.session import messages, securing
from evalsweep.orchestrator.session.lineage import Lineage
from evalsweep.orchestrator.store import copies, runs, sightings
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.watch import staging
from evalsweep.tasks.errors import InputError
from evalsweep.workers.checkpoint.files import File


@dataclass(slots=True, eq=False)
class Submission:
    number: int | None
    """One that an earlier session left undone has none."""
    path: str
    checkpoint: Checkpoint | None
    """It is the checkpoint as it was secured. One on the hub or in a bucket has none."""
    stamps: securing.Stamps = field(default_factory=dict)
    errors: list[InputError] = field(default_factory=list)
    """They say what could not be planned."""
    state: JobState | None = None
    is_answered: bool = False
    is_dropped: bool = False
    is_abandoned: bool = False
    """It was left by a training that has since been started over, or taken back to an earlier step."""
    submitted_at: float = field(default_factory=time.monotonic)

    @property
    def copy(self) -> str | None:
        return self.checkpoint.copy if self.checkpoint else None

    def mark(self, job: Job) -> None:
        """Tells the job what its files were when they were secured. The session removes them, and not the driver."""
        job.checkpoint = dataclasses.replace(job.checkpoint, is_staged=False)
        for name, file in job.layout.files.items():
            if self.copy and (stamps := self.stamps.get(file.path)):
                original = Path(job.checkpoint.folder) / Path(file.path).relative_to(self.copy)
                job.originals[name] = File(str(original)), stamps[0]
                job.secured[name] = stamps[1][:2]

    def discard(self, database: Database) -> None:
        if not self.copy:
            return
        job = self.state.job if self.state else None
        if job and job.checkpoint.copy and job.checkpoint.copy != self.copy:  # It was converted.
            staging.discard(database, job.checkpoint.copy)
        if job:
            staging.discard_keeping_digests(database, self.copy, job)
        else:
            staging.discard(database, self.copy)
        securing.remove(Path(self.copy))


class Ledger:
    def __init__(self, run_id: int, spec: Mapping[str, Any], selection: Selection, start_step: int | None) -> None:
        self.lineage = Lineage(start_step)
        self._run_id = run_id
        self._spec = spec
        self._selection = selection
        self._announced: set[str] = set()

    def announced(self, message: messages.Securing) -> None:
        self._announced.add(message.folder)

    def enter(self, database: Database, message: messages.Submitted) -> Submission:
        checkpoint = message.checkpoint and renamed(message.checkpoint, self._selection.renames)
        submission = Submission(message.number, message.path, checkpoint, message.stamps)
        self.record(database, submission)
        self._announced.discard(submission.copy or "")
        return submission

    def record(self, database: Database, submission: Submission, job: Job | None = None) -> None:
        """Once it has a job, the record says which results the copy is kept for."""
        if (checkpoint := submission.checkpoint) and checkpoint.copy:
            wanted = [(job.engine.key, planned.task_hash) for planned in job.results] if job else []
            copies.add(database, checkpoint.copy, checkpoint, self._run_id, wanted)
        if seen := job.checkpoint if job else checkpoint:
            sightings.see(database, self._run_id, [seen])
            if not submission.is_abandoned:
                self.lineage.add(database, seen)

    def leftovers(self, database: Database, origin: str | None = None) -> list[Submission]:
        """Takes over what dead sessions left: those of the same sweep, or else those of the training run `origin`."""
        taken = []
        with database.write():  # So that two sessions do not both take one.
            for copy in copies.unclaimed(database):
                folder = Path(copy.folder)
                if copy.run_id is None or not (folder.name.startswith(securing.PREFIX) and folder.is_dir()):
                    continue
                run = runs.find(database, copy.run_id)
                if copy.origin == origin if origin else run and run.spec == self._spec:
                    checkpoint = staging.as_checkpoint(copy, self._selection.submitted(copy.path).spec)
                    copies.add(database, copy.folder, checkpoint, self._run_id, copy.wanted)
                    is_abandoned = copy.path not in self.lineage.of(database, checkpoint.model)
                    taken.append(Submission(None, copy.path, checkpoint, is_abandoned=is_abandoned))
        return taken

    def close(self, database: Database, unread: Iterable[object]) -> None:
        """Records the last submissions, and removes what a trainer that died was in the middle of copying."""
        for message in unread:
            if isinstance(message, messages.Securing):
                self.announced(message)
            elif isinstance(message, messages.Submitted) and message.number is not None:
                self.enter(database, message)
        for folder in self._announced:
            for suffix in ("", ".draft"):
                securing.remove(Path(folder + suffix))
