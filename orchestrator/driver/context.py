"""Names the parts of a run that the driver is given."""

from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from evalsweep.orchestrator.cluster import Cluster
from evalsweep.orchestrator.driver.display import Display
from evalsweep.orchestrator.driver.head_start import HeadStart
from evalsweep.orchestrator.driver.progress import Progress
from evalsweep.orchestrator.outcome import Problems
from evalsweep.orchestrator.scoring.recorder import Recorder
from evalsweep.orchestrator.signals import Signals
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.task_process import TaskProcess
from evalsweep.orchestrator.trackers.publisher import Publisher


@dataclass(frozen=True, slots=True)
class RunContext:
    """These are the parts of a run that the loop works with, and that outlive it."""

    run_id: int
    database: Database
    cluster: Cluster
    head_start: HeadStart
    process: TaskProcess
    recorder: Recorder
    publisher: Publisher
    progress: Progress
    display: Display
    problems: Problems
    signals: Signals
    events: SimpleQueue[Any]
    """Other threads speak to the loop only through this queue."""
    log: Path
