"""The control plane: it plans a sweep, drives its workers, stores the results and answers questions about them.

Start at `api.py`, which runs a sweep from start to end. The packages follow a sweep's way: `sweep` says what is wanted,
`checkpoints` finds the weights, `plan` makes a job of each, `driver` has the jobs computed as `scheduler` decides,
`scoring` turns responses into results, `store` keeps them, and `history` queries them. The other modules at this level
are what all of those share. Only the names in `__all__` are public, and `evalsweep` itself has them too.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalsweep.orchestrator.api import run
    from evalsweep.orchestrator.history.store import Store
    from evalsweep.orchestrator.outcome import CheckpointOutcome, Outcome
    from evalsweep.orchestrator.session.callback import EvalCallback
    from evalsweep.orchestrator.session.client import Session
    from evalsweep.orchestrator.sweep.spec import Sweep
    from evalsweep.tasks.errors import InputError

__all__ = ["CheckpointOutcome", "EvalCallback", "InputError", "Outcome", "Session", "Store", "Sweep", "run"]

_HOMES = {
    "CheckpointOutcome": "orchestrator.outcome",
    "EvalCallback": "orchestrator.session.callback",
    "InputError": "tasks.errors",
    "Outcome": "orchestrator.outcome",
    "Session": "orchestrator.session.client",
    "Store": "orchestrator.history.store",
    "Sweep": "orchestrator.sweep.spec",
    "run": "orchestrator.api",
}


def __getattr__(name: str) -> Any:
    """Imports a public name on its first use, so that `evalsweep --help` does not pay for it."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"evalsweep.{_HOMES[name]}"), name)
