"""Holds what a user says about how a dialogue is to be run and judged."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Judging = Literal["grade", "rate", "compare", "labels"]


@dataclass(frozen=True, slots=True)
class DialogueSettings:
    has_judge: bool = False
    judging: Judging | None = None
    rubric: str | None = None
    baseline: str | None = None
    references: str | None = None
    history: Literal["own", "file"] | None = None
    task_args: Mapping[str, Any] = field(default_factory=dict)
    allow_code_execution: bool = False
