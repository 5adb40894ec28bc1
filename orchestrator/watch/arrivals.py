"""Tells which of the checkpoints in a watched folder are due, from how their files change between scans."""

import contextlib
import time
from dataclasses import dataclass, field

from evalsweep.orchestrator.checkpoints import hub_gguf, locations
from evalsweep.orchestrator.checkpoints.discovery import Checkpoint, hub_reference, signature
from evalsweep.orchestrator.plan.jobs import Job
from evalsweep.orchestrator.plan.selection import Candidate
from evalsweep.tasks.errors import InputError

QUIET_SECONDS = 5
"""A file can have its full size before it has its content, and a trainer writes the tokenizer after the weights."""
_OLD_SECONDS = 120
_RETRY_SECONDS = 60


@dataclass(slots=True)
class Arrival:
    candidate: Candidate
    is_new: bool
    """A new one came after the watch began."""
    files: list[tuple[str, int, int]] | None = None
    due: float | None = None
    """It is tried at this time or, if this is None, when its files change."""
    job: Job | None = None
    stamps: object = None
    """These are the sizes and times of the files that its job loads."""
    faults: list[InputError] = field(default_factory=list)
    """They say why it has no job."""

    def try_later(self) -> None:
        """What it lacks may lie outside its arrival folder."""
        self.due = time.monotonic() + _RETRY_SECONDS


class Arrivals:
    def __init__(self) -> None:
        self.known: dict[tuple[str, str, str], Arrival] = {}
        self.changed = time.monotonic()
        """A checkpoint was last being written at this time. It lies ahead while one waits to be quiet."""
        self._scans = 0

    def update(self, candidates: list[Candidate]) -> tuple[list[Checkpoint], list[Checkpoint]]:
        """Returns the checkpoints that are new, and those that vanished before they had a job."""
        now = time.monotonic()
        before, self.known = self.known, {}
        new = []
        for candidate in candidates:
            checkpoint = candidate.checkpoint
            key = checkpoint.model, checkpoint.name, candidate.settings
            arrival = self.known[key] = before.pop(key, Arrival(candidate, self._scans > 0))
            if arrival.files is None:
                new.append(checkpoint)
            arrival.candidate = candidate
            try:
                files = signature(checkpoint)
            except InputError:  # Its bucket cannot be reached just now, so it is not known to be unchanged.
                files = []
            if files != arrival.files:
                age = time.time() - max((mtime for _, _, mtime in files), default=0) / 1e9
                # It must be so old that another machine's clock does not matter.
                settled = arrival.files is None and not arrival.is_new and age > _OLD_SECONDS
                arrival.files = files
                arrival.due = now if settled else now + QUIET_SECONDS
                self.changed = max(self.changed, arrival.due)
        self._scans += 1
        # One that is still there has only dropped out of --last, or its folder could not be read for a moment.
        self.known |= {
            key: arrival for key, arrival in before.items() if arrival.job or _is_there(arrival.candidate.checkpoint)
        }
        return new, [arrival.candidate.checkpoint for key, arrival in before.items() if key not in self.known]

    def due(self, scanned: float) -> list[Arrival]:
        """Returns those that were still unchanged at this scan. New ones come first, as they will be deleted."""
        due = [arrival for arrival in self.known.values() if arrival.due is not None and arrival.due <= scanned]
        new = sorted(
            (arrival for arrival in due if arrival.is_new), key=lambda arrival: arrival.candidate.checkpoint.place()
        )
        return new + [arrival for arrival in due if not arrival.is_new]


def _is_there(checkpoint: Checkpoint) -> bool:
    if not locations.is_located(checkpoint.path):
        return bool(hub_reference(checkpoint.spec.path) or hub_gguf.reference(checkpoint.spec.path))
    with contextlib.suppress(InputError):
        return locations.parse(checkpoint.copy or checkpoint.path).exists()
    return True
