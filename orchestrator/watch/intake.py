"""Brings in checkpoints beside the driver's loop: watches for them, converts, plans and stages them."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.checkpoints.searching import holds_weights
from evalsweep.orchestrator.outcome import Problems
from evalsweep.orchestrator.plan.clashes import NameClash
from evalsweep.orchestrator.plan.jobs import Job, about
from evalsweep.orchestrator.plan.planner import Planner
from evalsweep.orchestrator.plan.selection import Candidate, Selection
from evalsweep.orchestrator.store import sightings
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.sweep.spec import Sweep
from evalsweep.orchestrator.text import relative
from evalsweep.orchestrator.watch import staging
from evalsweep.orchestrator.watch.arrivals import Arrival, Arrivals
from evalsweep.orchestrator.watch.converting import Converter
from evalsweep.tasks.errors import InputError, summarise
from evalsweep.workers.checkpoint.files import stamp
from evalsweep.workers.messages import Notice
from evalsweep.workers.storage.addresses import is_address

_SCAN_SECONDS = 1
_BUCKET_SCAN_SECONDS = 5
_HUB_SCAN_SECONDS = 60
_RESCAN_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Admitted:
    job: Job
    is_new: bool = False
    """A checkpoint that was written during the watch goes ahead of the others."""
    replaces: Job | None = None
    overtakes: bool = False
    """It also goes ahead of the jobs that are reserved for busy workers."""


@dataclass(frozen=True, slots=True)
class Rejected:
    error: InputError


class Intake:
    def __init__(
        self,
        sweep: Sweep,
        selection: Selection,
        converter: Converter,
        planner: Callable[[Database], Planner],
        run_id: int,
        deliver: Callable[[Any], None],
    ) -> None:
        self._sweep = sweep
        self._selection = selection
        self._converter = converter
        self._make_planner = planner
        self._run_id = run_id
        self._deliver = deliver
        self._arrivals = Arrivals()
        self._scan_errors: list[InputError] = []
        """They say why entries of the sweep gave no checkpoint at the last scan, or why some were left out."""
        self._idle_at: float | None = None
        """The last scan that left nothing due began at this time. It is None while a checkpoint is being taken in."""
        self._admitted_at = 0.0
        self._stopped = threading.Event()
        self._ended = False

    def start(self, store: Path, candidates: list[Candidate]) -> None:
        threading.Thread(target=self._serve, args=(store, candidates), daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def is_over(self, worked: float) -> bool:
        """Tells whether all has been delivered. `worked` is when the driver last had anything to do."""
        patience, idle_at = self._sweep.idle_exit, self._idle_at
        if patience and idle_at and idle_at - max(worked, self._admitted_at, self._arrivals.changed) >= patience:
            self.stop()
        return self._ended

    def _serve(self, store: Path, candidates: list[Candidate]) -> None:
        try:
            with contextlib.closing(Database(store)) as database:
                self._database, self._planner = database, self._make_planner(database)
                if self._sweep.watch:
                    self._watch()
                    return
                for candidate in candidates:
                    if not self._stopped.is_set():
                        self._reject(self._take(Arrival(candidate, is_new=False)))
        except Exception as error:
            unforeseen = InputError(
                f"no more checkpoints could be taken in ({summarise(error)}).", "Run again to resume."
            )
            self._reject([error if isinstance(error, InputError) else unforeseen])
        finally:
            self._ended = True

    def _watch(self) -> None:
        while not self._stopped.is_set():
            started = time.monotonic()
            self._scan()
            scanned = time.monotonic()
            for arrival in self._arrivals.due(started):
                self._idle_at = None
                if self._stopped.is_set() or time.monotonic() - scanned > _RESCAN_SECONDS:
                    break
                arrival.faults = self._take(arrival)
                self._tell_waiting(arrival.faults)
            else:
                self._idle_at = started
                # A shared filesystem's server should not spend more than a moment on us.
                self._stopped.wait(max(self._interval(), 20 * (scanned - started)))
        waiting = [
            fault for arrival in self._arrivals.known.values() for fault in arrival.faults if not _is_spent(arrival)
        ]
        self._reject([*waiting, *self._scan_errors])

    def _interval(self) -> float:
        on_hub = any(entry.is_hub_pattern for entry in self._selection.entries)
        in_bucket = any(is_address(entry.spec.path) for entry in self._selection.entries)
        usual = _BUCKET_SCAN_SECONDS if in_bucket else _SCAN_SECONDS
        return min(_HUB_SCAN_SECONDS, self._sweep.idle_exit or _HUB_SCAN_SECONDS) if on_hub else usual

    def _scan(self) -> None:
        survivors = functools.partial(staging.survivors, self._database)
        candidates, self._scan_errors = self._selection.find(survivors, skip_clashes=True)
        self._tell_waiting(self._scan_errors)
        while self._selection.notices:
            self._deliver(Notice(self._selection.notices.pop(0)))
        new, vanished = self._arrivals.update(candidates)
        sightings.see(self._database, self._run_id, new)
        for checkpoint in vanished:
            if Path(checkpoint.path).is_absolute() or checkpoint.is_in_bucket:
                cause = relative(f"{checkpoint.path} was deleted before it was whole.")
                self._reject([InputError(cause, "Have the trainer keep checkpoints for longer.")])
            else:  # What looked like a hub id has become a folder.
                sightings.forget(self._database, checkpoint)

    def _tell_waiting(self, errors: list[InputError]) -> None:
        for error in errors:
            # Most of these pass by themselves, but a clash stays until the user acts.
            self._deliver(Notice(f"left out: {error}" if isinstance(error, NameClash) else f"waiting: {error.cause}"))

    def _reject(self, errors: list[InputError]) -> None:
        for error in errors:
            self._deliver(Rejected(error))

    def _take(self, arrival: Arrival) -> list[InputError]:
        """Admits the checkpoint, or returns why not."""
        checkpoint, problems = arrival.candidate.checkpoint, Problems()
        arrival.due = None
        try:
            # This raises `InputError` for a task that cannot be prepared, which no later checkpoint would mend.
            for job in self._planner.plan([arrival.candidate], problems):
                if error := self._admit(arrival, job):
                    problems.add(about(checkpoint, error))
                else:
                    self._reject(problems.errors)
                    return []
        except OSError as error:  # The trainer may be moving or deleting its files at this very moment.
            problems.add(about(checkpoint, InputError(str(error))))
        if _is_spent(arrival):
            return []
        # A conversion that has failed is too costly to repeat on the same files.
        if not self._converter.is_due(checkpoint):
            arrival.try_later()
        return problems.errors

    def _admit(self, arrival: Arrival, job: Job) -> InputError | None:
        """Stages the job and hands it to the driver. Returns the error, if it cannot be staged."""
        on_disk = {name: stamp(Path(file.path))[:2] for name, file in job.layout.files.items() if not file.repo}
        stamps = on_disk, job.layout.in_bucket
        if stamps == arrival.stamps:
            return None
        if self._sweep.stage and not (job.checkpoint.copy or job.is_recorded):
            if not self._planner.is_complete(job):
                try:
                    staging.stage(self._database, self._run_id, self._sweep.stage, job)
                except InputError as error:
                    return error
            staging.discard_stale(self._database, job.checkpoint)
        if arrival.job:
            sightings.see(self._database, self._run_id, [job.checkpoint])
        self._deliver(Admitted(job, arrival.is_new or arrival.job is not None, arrival.job))
        arrival.job = job
        arrival.stamps = stamps
        self._admitted_at = time.monotonic()
        return None


def _is_spent(arrival: Arrival) -> bool:
    """A checkpoint that is deleted after it was admitted is no fault."""
    return arrival.job is not None and not holds_weights(arrival.candidate.checkpoint.path)
