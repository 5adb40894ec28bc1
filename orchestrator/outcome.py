"""Defines what a run returns. These fields are public, as are the same ones in `run --json`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from evalsweep.tasks.errors import InputError

Wait = Literal["starting", "preparing", "hashing", "requests", "idle"]
"""A worker waits for its process to start, for tasks, for a checkpoint's hash, for requests, or has nothing to do."""


@dataclass(slots=True)
class Requests:
    total: int = 0
    computed: int = 0
    reused: int = 0
    """These were answered from the store, or by the same request in another task."""
    failed: int = 0

    @property
    def done(self) -> int:
        return self.computed + self.reused

    @property
    def pending(self) -> int:
        return self.total - self.done - self.failed


@dataclass(slots=True)
class Engines:
    starts: int = 0
    swaps: int = 0


@dataclass(slots=True)
class Tokens:
    computed: int = 0
    saved: int = 0
    """Computing each request alone would have taken this many more."""
    answered: int = 0
    """The computed requests have this many, with each answer's budget counted up to 512 tokens."""
    pending: int = 0
    """In a dry run, the pending requests have this many, counted the same way."""


@dataclass(slots=True)
class Outcome:
    status: Literal["complete", "incomplete", "interrupted", "dry-run", "prepared"] = "incomplete"
    requests: Requests = field(default_factory=Requests)
    engines: Engines = field(default_factory=Engines)
    tokens: Tokens = field(default_factory=Tokens)
    scores: list[dict[str, Any]] = field(default_factory=list)
    """These are the rows that `evalsweep scores --format json` would print for this sweep's results."""
    problems: list[str] = field(default_factory=list)
    """They say why results are missing."""
    plan: list[dict[str, Any]] = field(default_factory=list)
    """In a dry run, it says what is stored and what is pending, per checkpoint and task."""
    seconds: dict[str, float] = field(default_factory=dict)
    """It says where the time went. Hashing, loading, computing and waiting are summed over workers."""
    worker_hours: float | None = None
    """A dry run estimates it from earlier runs of the same models and engine keys, if there are any."""
    fallbacks: list[dict[str, str]] = field(default_factory=list)
    """It lists each shortcut that applied but was not used, with its `shortcut`, `checkpoint` and `reason`."""
    waits: dict[Wait, float] = field(default_factory=dict)
    """It divides the seconds of `waiting` by what the workers waited for."""

    def as_json(self) -> dict[str, Any]:
        counts = {name: asdict(getattr(self, name)) for name in ("requests", "engines", "tokens")}
        counts["requests"]["pending"] = self.requests.pending
        # `asdict` would copy every row of a large sweep's scores.
        return {member.name: getattr(self, member.name) for member in fields(self)} | counts


@dataclass(slots=True)
class CheckpointOutcome(Outcome):
    """A session gives this for each checkpoint. Its `total` seconds run from the submission to the scores."""

    path: str = ""
    model: str | None = None
    step: int | None = None
    is_best: bool = False
    """It was the best so far, and went into the session's `keep_best` folder."""
    regression: str | None = None
    """If the session has a `regression_margin`, this says how it is significantly worse than an earlier checkpoint."""


class Problems:
    """Gathers the errors that leave a run incomplete, and holds them back until something is known to run."""

    def __init__(self) -> None:
        self.errors: list[InputError] = []
        self.messages: list[str] = []
        """It has the text of each error. `Outcome.problems` is this very list."""
        self.all_input = True
        """It is true while each is a fault of the input, which no second try would mend."""
        self._show: Callable[[str], None] | None = None

    def add(self, error: InputError, *, of_input: bool = True) -> None:
        self.all_input &= of_input
        if (message := str(error)) not in self.messages:
            self.errors.append(error)
            self.messages.append(message)
            if self._show:
                self._show(message)

    def withdraw(self, error: InputError) -> None:
        if str(error) in self.messages:
            position = self.messages.index(str(error))
            del self.errors[position], self.messages[position]

    def release(self, show: Callable[[str], None]) -> None:
        """Shows the errors that were held back, and from now on each as it is added."""
        self._show = show
        for message in self.messages:
            show(message)

    def as_error(self) -> InputError:
        first, *others = self.errors
        more = f"\nNothing can run: there are {len(others)} more problem(s)." if others else ""
        return InputError(first.cause, (first.remedy + more).lstrip("\n"))
