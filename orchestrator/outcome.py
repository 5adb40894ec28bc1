"""What a run comes to."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from evalsweep.tasks.errors import InputError


@dataclass(slots=True)
class Requests:
    total: int = 0
    computed: int = 0
    reused: int = 0
    """Answered from the store, or by the same request in another task."""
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
    """How many more it would have taken to compute each request alone."""
    answered: int = 0
    """Of the requests that were computed, counting each answer's budget up to 512 tokens."""
    pending: int = 0
    """For a dry run: of the pending requests, counted the same way."""


@dataclass(slots=True)
class Outcome:
    status: Literal["complete", "incomplete", "interrupted", "dry-run", "prepared"] = "incomplete"
    requests: Requests = field(default_factory=Requests)
    engines: Engines = field(default_factory=Engines)
    tokens: Tokens = field(default_factory=Tokens)
    scores: list[dict[str, Any]] = field(default_factory=list)
    """The rows that `evalsweep scores --format json` would print for this sweep's results."""
    problems: list[str] = field(default_factory=list)
    """Why results are missing."""
    plan: list[dict[str, Any]] = field(default_factory=list)
    """For a dry run: what is stored and what is pending, per checkpoint and task."""
    seconds: dict[str, float] = field(default_factory=dict)
    """Where the time went. Hashing, loading, computing and waiting are summed over workers."""
    worker_hours: float | None = None
    """For a dry run: an estimate from earlier runs of the same models and engine keys, if there are any."""
    fallbacks: list[dict[str, str]] = field(default_factory=list)
    """Each shortcut that applied but was not used, with its `shortcut`, `checkpoint` and `reason`."""

    def as_json(self) -> dict[str, Any]:
        counts = {name: asdict(getattr(self, name)) for name in ("requests", "engines", "tokens")}
        counts["requests"]["pending"] = self.requests.pending
        # `asdict` would copy every row of a large sweep's scores.
        return {own.name: getattr(self, own.name) for own in fields(self)} | counts


class Problems:
    """The errors that leave a run incomplete. They are held back until it is known that something else can run."""

    def __init__(self) -> None:
        self.errors: list[InputError] = []
        self.messages: list[str] = []
        """The text of each error. `Outcome.problems` is this very list."""
        self.all_input = True
        """Whether each is a fault of the input, which no second try would mend."""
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
