"""Defines the record of what a task has read."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(slots=True)
class Sources:
    """Records what a task's samples were made from. They stay valid while these do not change."""

    patterns: set[str] = field(default_factory=set)
    """These globs match the local data files."""
    opened: set[str] = field(default_factory=set)
    """A user's task code opened these files."""
    side_files: dict[str, str] = field(default_factory=dict)
    hub: set[tuple[str, str]] = field(default_factory=set)
    """Each pair names a hub dataset and its revision."""
    mirror: Path | None = None
    """The data came from this folder of the mirror."""
