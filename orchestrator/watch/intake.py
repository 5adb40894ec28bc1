"""Brings in checkpoints beside the driver's loop: watches for them, converts, plans and stages them."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.checkpoints.discovery import holds_weights
from evalsweep.orchestrator.outcome import Problems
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

_SCAN_SECONDS = 1
_HUB_SCAN_SECONDS = 60
_RESCAN_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Admitted:
    job: Job
    is_new: bool = False
    """Whether it was written during the watch, which puts it ahead of the others."""
    replaces: Job | None = None


@dataclass(frozen=True, slots=True)
class Rejected:
    reason: str


class Intake:
    def __init__(
        self,
        sweep: Sweep,
        selection: Selection,
        converter: Converter,
        planner: Callable[[Database], Planner],
        run_id: int,
        announce: Callable[[str], None],
        deliver: Callable[[Any], None],
    ) -> None:
        self._sweep = sweep
        self._selection = selection
        self._converter = converter
        self._make_planner = planner
        self._run_id = run_id
        self._announce = announce
        self._deliver = deliver
        self._arrivals = Arrivals()
        self._absent: list[str] = []
        """Why entries of the sweep have had no checkpoint so far."""
        self._idle_at: float | None = None
        """The start of the last scan that left nothing due, or None while one is worked on."""
        self._admitted_at = 0.0
        self._stopped = threading.Event()
        self._ended = False

    def start(self, store: Path, candidates: list[Candidate]) -> None:
        threading.Thread(target=self._serve, args=(store, candidates), daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def is_over(self, worked: float) -> bool:
        """Whether all has been delivered. `worked` is when the driver last had anything to do."""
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
                for candidate in [] if self._sweep.watch else candidates:
                    if not self._stopped.is_set():
                        self._reject(self._take(Arrival(candidate, is_new=False)))
        except Exception as error:
            unforeseen = f"no more checkpoints could be taken in ({summarise(error)}).\nRun again to resume."
            self._reject([str(error) if isinstance(error, InputError) else unforeseen])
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
                for fault in arrival.faults:
                    self._deliver(Notice(f"waiting: {fault.splitlines()[0]}"))
            else:
                self._idle_at = started
                # A shared filesystem's server should not spend more than a moment on us.
                self._stopped.wait(max(self._interval(), 20 * (scanned - started)))
        waiting = [fault for own in self._arrivals.known.values() for fault in own.faults if not _is_spent(own)]
        self._reject([*waiting, *self._absent])

    def _interval(self) -> float:
        on_hub = any(entry.is_hub_pattern for entry in self._selection.entries)
        return min(_HUB_SCAN_SECONDS, self._sweep.idle_exit or _HUB_SCAN_SECONDS) if on_hub else _SCAN_SECONDS

    def _scan(self) -> None:
        absent: list[InputError] = []
        candidates = self._selection.find(lambda spec: staging.survivors(self._database, spec), absent.append)
        self._absent = list(map(str, absent))
        for fault in self._absent:
            self._deliver(Notice(f"waiting: {fault.splitlines()[0]}"))
        new, vanished = self._arrivals.update(candidates)
        sightings.see(self._database, self._run_id, new)
        remedy = "Have the trainer keep checkpoints for longer."
        for checkpoint in vanished:
            if Path(checkpoint.path).is_absolute():
                self._reject([relative(f"{checkpoint.path} was deleted before it was whole.\n{remedy}")])
            else:  # What looked like a hub id has become a folder.
                sightings.forget(self._database, checkpoint)

    def _reject(self, faults: list[str]) -> None:
        for fault in faults:
            self._deliver(Rejected(fault))

    def _take(self, arrival: Arrival) -> list[str]:
        """Admit the checkpoint, or return why not."""
        candidate, problems = arrival.candidate, Problems()
        checkpoint, arrival.due = self._converter.recall(candidate.checkpoint), None
        try:
            if self._converter.wanted(checkpoint):
                self._announce(f"converting {checkpoint.label}")
                checkpoint = self._converter.convert(self._database, checkpoint)
        except InputError as error:
            return [] if _is_spent(arrival) else [about(checkpoint, str(error))]
        # This raises for a task that cannot be prepared, which no later checkpoint would mend.
        for job in self._planner.plan([candidate._replace(checkpoint=checkpoint)], problems):
            try:
                self._admit(arrival, job)
            except (InputError, OSError) as error:
                problems.add(about(checkpoint, str(error)))
            else:
                self._reject(problems.messages)
                return []
        if _is_spent(arrival):
            return []
        arrival.try_later()
        return problems.messages

    def _admit(self, arrival: Arrival, job: Job) -> None:
        stamps = {name: stamp(Path(file.path))[:2] for name, file in job.layout.files.items() if not file.repo}
        if stamps == arrival.stamps:
            return
        if self._sweep.stage and not job.checkpoint.copy:
            if not self._planner.is_complete(job):
                staging.stage(self._database, self._run_id, self._sweep.stage, job)
            staging.discard_stale(self._database, job.checkpoint)
        if arrival.job:
            sightings.see(self._database, self._run_id, [job.checkpoint])
        self._deliver(Admitted(job, arrival.is_new or arrival.job is not None, arrival.job))
        arrival.job, arrival.stamps, self._admitted_at = job, stamps, time.monotonic()


def _is_spent(arrival: Arrival) -> bool:
    """A checkpoint that is deleted after it was admitted is no fault."""
    return arrival.job is not None and not holds_weights(arrival.candidate.checkpoint.path)
