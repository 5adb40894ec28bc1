"""Defines what a session's two processes say to each other."""

from dataclasses import dataclass, field
from pathlib import Path

from evalsweep.orchestrator.checkpoints.discovery import Checkpoint
from evalsweep.orchestrator.outcome import CheckpointOutcome, Outcome
from evalsweep.orchestrator.session.securing import Stamps
from evalsweep.orchestrator.sweep.spec import Sweep
from evalsweep.tasks.errors import InputError


@dataclass(frozen=True, slots=True)
class Begin:
    """This is the trainer's first message. `Session` explains the settings."""

    sweep: Sweep
    store: Path
    log: Path
    max_disk: int | None
    keep_best: Path | None
    rank_by: tuple[str, ...]
    regression_margin: float | None
    start_step: int | None


@dataclass(frozen=True, slots=True)
class Securing:
    """The trainer is about to fill this folder. If it dies before it has submitted it, the folder is removed."""

    folder: str


@dataclass(frozen=True, slots=True)
class Submitted:
    number: int | None
    """One that is sent again, since the last process died and may not have recorded it, has none."""
    path: str
    checkpoint: Checkpoint | None = None
    """One on a disk has been named and secured. One on the hub or in a bucket is yet to be looked for."""
    stamps: Stamps = field(default_factory=dict)
    """For each secured file's path, it has the original's stamp and its own."""


@dataclass(frozen=True, slots=True)
class Finish:
    """No more will be submitted. The run ends when it has done what it has."""


@dataclass(frozen=True, slots=True)
class Ready:
    known_paths: list[str]
    """The store has results of these checkpoints. Their names bear on those of new ones."""


@dataclass(frozen=True, slots=True)
class Said:
    """This is a notice or an error for the user."""

    text: str


@dataclass(frozen=True, slots=True)
class Finished:
    number: int | None
    """A checkpoint that an earlier session left undone has none."""
    outcome: CheckpointOutcome | InputError


@dataclass(frozen=True, slots=True)
class Ended:
    outcome: Outcome | InputError
