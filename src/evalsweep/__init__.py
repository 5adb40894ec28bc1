"""Evaluate many checkpoints on many benchmarks, and never compute an answer twice.

    from evalsweep import Store, Sweep, run

    outcome = run(Sweep(checkpoints=["runs/math"], tasks=["arc_easy"]))
    scores = Store().scores(model="math")

Only the names in `__all__` are public. The code lies in `orchestrator/`, `workers/` and `tasks/` at the top of the
repository. This folder links to them, which gives the installer, editors and mypy one ordinary package.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalsweep.orchestrator import CheckpointOutcome, EvalCallback, InputError, Outcome, Session, Store, Sweep, run
else:

    def __getattr__(name: str) -> Any:
        """Imports a public name on its first use, so that `evalsweep --help` does not pay for it."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from evalsweep import orchestrator

        return getattr(orchestrator, name)


__all__ = ["CheckpointOutcome", "EvalCallback", "InputError", "Outcome", "Session", "Store", "Sweep", "run"]
