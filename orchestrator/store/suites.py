"""Keeps each suite's definition as a file in `suites/`, where it outlives the database."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.durable import durably
from evalsweep.tasks.errors import InputError

NAME = re.compile(r"\w[\w.+-]{0,99}")


@dataclass(frozen=True, slots=True)
class Averaging:
    """Says how an lm-eval group is averaged, so that this can be done from its tasks' stored scores."""

    tasks: list[str]
    metrics: list[dict[str, Any]]
    """Each has its `metric`, `weight_by_size` and `filters`, of which none means all."""
    digest: str


@dataclass(frozen=True, slots=True)
class Member:
    task: str
    weight: float = 1
    metric: str | None = None
    """By default it is the task's main one."""
    filter: str | None = None
    chance: float | None = None
    """By default it is worked out from the task's samples."""
    averaging: Averaging | None = None


@dataclass(frozen=True, slots=True)
class Suite:
    name: str
    members: list[Member]
    scaled: bool = False
    """If it is set, each member counts from 0 at chance to 1 at a perfect score."""

    @property
    def is_group(self) -> bool:
        """Such a suite only stands in for its group, on the checkpoints that have just the group's tasks."""
        return [member.task for member in self.members] == [self.name]


def names(store: Path) -> list[str]:
    return sorted(file.stem for file in store.glob("suites/[!.]*.json"))


def read(store: Path, name: str) -> Suite | None:
    if not NAME.fullmatch(name) or not (file := _path(store, name)).exists():
        return None
    try:
        fields = json.loads(file.read_bytes())
        members = [
            Member(**member | {"averaging": member["averaging"] and Averaging(**member["averaging"])})
            for member in fields["members"]
        ]
        return Suite(name, members, fields["scaled"])
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{file} is damaged.", f"Define it again with `evalsweep suite {name} -t ...`.") from None


def write(store: Path, suite: Suite) -> None:
    with durably(_path(store, suite.name)) as stream:
        stream.write(json.dumps(asdict(suite), indent=1).encode())


def remove(store: Path, name: str) -> None:
    _path(store, name).unlink()


def _path(store: Path, name: str) -> Path:
    return store / "suites" / f"{name}.json"
