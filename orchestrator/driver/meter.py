"""Counts one job's requests and tokens, and measures its pace."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from evalsweep.orchestrator.outcome import Outcome

_RATE_SECONDS = 30
_FIRST_RATE_SECONDS = 2


class _Reading(NamedTuple):
    time: float
    tokens_computed: int


@dataclass(slots=True)
class Meter:
    total: int
    tokens_left: int
    """It includes an allowance for each answer."""
    asked: int = 0
    """This many of its requests are known. A dialogue's become known one by one."""
    done: int = 0
    failed: int = 0
    tokens_unshared: int = 0
    outcome: Outcome = field(default_factory=Outcome)
    """It has this job's part of the run's counts and times."""
    readings: deque[_Reading] = field(default_factory=deque)

    @property
    def tokens_computed(self) -> int:
        return self.outcome.tokens.computed

    def take_reading(self) -> None:
        now = time.monotonic()
        self.readings.append(_Reading(now, self.tokens_computed))
        while len(self.readings) > 2 and now - self.readings[1].time > _RATE_SECONDS:
            self.readings.popleft()

    def stop(self) -> None:
        self.tokens_left = 0
        self.readings.clear()

    def rate(self) -> float:
        """Returns the tokens that have lately been computed in a second, or 0 if it is too early to tell."""
        if len(self.readings) < 2 or (seconds := time.monotonic() - self.readings[0].time) < _FIRST_RATE_SECONDS:
            return 0
        return (self.tokens_computed - self.readings[0].tokens_computed) / seconds
