"""These are calls for a task process, which must be able to import them."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from evalsweep.orchestrator.forks import ForkedCall


@dataclass
class Wait(ForkedCall):
    """Says that it has begun, waits while the gate exists, and returns its process's id."""

    gate: Path
    time_limit: float | None = None
    leaves_no_state: bool = False
    runs_alone: bool = False

    def in_fork(self, scratch, tell):
        tell(os.getpid())
        while self.gate.exists():
            time.sleep(0.01)
        return os.getpid()
