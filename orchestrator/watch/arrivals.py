"""Tells which of the checkpoints in a watched folder are due, from how their files change between scans."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from evalsweep.orchestrator.checkpoints.discovery import Checkpoint, hub_reference, signature
from evalsweep.orchestrator.plan.jobs import Job
from evalsweep.orchestrator.plan.selection import Candidate

QUIET_SECONDS = 5
"""A file can have its full size before it has its content, and a trainer writes the tokenizer after the weights."""
_OLD_SECONDS = 120
_RETRY_SECONDS = 60


@dataclass(slots=True)
class Arrival:
    candidate: Candidate
    is_new: bool
    """Whether it came after the watch began."""
    files: list[tuple[str, int, int]] | None = None
    due: float | None = None
    """When to try it, or None if not until its files change."""
    job: Job | None = None
    stamps: object = None
    """Of the files that its job loads."""
    faults: list[str] = field(default_factory=list)
    """Why it has no job."""

    def try_later(self) -> None:
        """What it lacks may lie outside its own folder."""
        self.due = time.monotonic() + _RETRY_SECONDS


class Arrivals:
    def __init__(self) -> None:
        self.known: dict[tuple[str, str, str], Arrival] = {}
        self.changed = time.monotonic()
        """When a checkpoint was last being written. It lies ahead while one waits to be quiet."""
        self._scans = 0

    def update(self, candidates: list[Candidate]) -> tuple[list[Checkpoint], list[Checkpoint]]:
        """Returns the checkpoints that are new, and those that vanished before they had a job."""
        now, before, self.known, new = time.monotonic(), self.known, {}, []
        for candidate in candidates:
            checkpoint = candidate.checkpoint
            key = checkpoint.model, checkpoint.name, candidate.settings
            arrival = self.known[key] = before.pop(key, Arrival(candidate, self._scans > 0))
            if arrival.files is None:
                new.append(checkpoint)
            arrival.candidate = candidate
            if (files := signature(checkpoint)) != arrival.files:
                age = time.time() - max((mtime for _, _, mtime in files), default=0) / 1e9
                # Old enough that another machine's clock does not matter.
                settled = arrival.files is None and not arrival.is_new and age > _OLD_SECONDS
                arrival.files, arrival.due = files, now if settled else now + QUIET_SECONDS
                self.changed = max(self.changed, arrival.due)
        self._scans += 1
        # One that is still there has only dropped out of --last, or its folder could not be read for a moment.
        self.known |= {key: own for key, own in before.items() if own.job or _is_there(own.candidate.checkpoint)}
        return new, [own.candidate.checkpoint for key, own in before.items() if key not in self.known]

    def due(self, scanned: float) -> list[Arrival]:
        """Those that were still unchanged at this scan. New ones come first, in the order that they will be deleted."""
        due = [own for own in self.known.values() if own.due is not None and own.due <= scanned]
        new = sorted((own for own in due if own.is_new), key=lambda own: own.candidate.checkpoint.place())
        return new + [own for own in due if not own.is_new]


def _is_there(checkpoint: Checkpoint) -> bool:
    if not checkpoint.path.startswith("/"):
        return hub_reference(checkpoint.spec.path) is not None
    return Path(checkpoint.copy or checkpoint.path).exists()
