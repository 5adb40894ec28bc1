"""Defines what a dialogue asks, what it gets back, and what it gives when it is over."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.keys import digest
from evalsweep.tasks.scores import Score

Role = Literal["model", "judge", "baseline"]
Message = dict[str, Any]
"""It has the form that chat templates take: a `role`, a `content`, and perhaps `tool_calls`."""


class Thread(NamedTuple):
    """Names one try at one sample. A sample that is repeated has several."""

    place: int
    repeat: int = 0


@dataclass(frozen=True, slots=True)
class Chat:
    """This is a request before any chat template has written it."""

    messages: list[Message]
    gen: dict[str, Any]
    """These are the task's generation settings. The user's override them."""
    tools: list[dict[str, Any]] = field(default_factory=list)

    def key(self) -> str:
        return digest(asdict(self))


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    """It has neither the reasoning nor the tool calls."""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    """Each has a `name` and its `arguments`."""
    unparsed: str | None = None
    """If the model wrote a tool call that could not be parsed, this says why."""
    is_capped: bool = False
    prompt_tokens: int = 0
    tokens: int = 0


class Halted(Exception):
    """The thread can go no further for now. Whatever its code makes of that is not used."""


class Asker(Protocol):
    async def ask(self, role: Role, thread: Thread, chat: Chat) -> Reply:
        """Returns the reply, or raises `Halted`."""

    def fail(self, thread: Thread, error: InputError) -> bool:
        """Leaves the result incomplete. Returns False instead if the thread was halted, which explains its error."""

    def reject(self, thread: Thread, verdict: str, chats: Sequence[Chat] | None = None) -> None:
        """Counts an unreadable verdict as a failed request, to be asked again. By default all the thread's are."""

    def count_tokens(self, text: str) -> int: ...


@dataclass(frozen=True, slots=True)
class Played:
    """This is what a dialogue gives. Its lists have an entry for each sample."""

    scores: list[Score]
    marks: list[dict[str, Any]]
    """Each maps a filter to the sample's `metrics` and its `filtered` answers, as for any other task."""
    records: list[dict[str, Any]]
    """Each has the sample's `conversation`, and whatever else its source wants kept."""


class Dialogue(Protocol):
    """This is a task with its data loaded."""

    docs: list[dict[str, Any]]
    targets: list[Any]
    total: int
    """The task has this many samples without a limit."""
    requests: int
    """It asks at least this often."""
    budget: int
    """An answer may have this many tokens, unless the user says otherwise."""
    version: Any
    """Scores of one version can be compared."""

    def asked(self) -> Any:
        """Returns all of the task that decides what the model is asked, without what only judges it."""

    def rehearse(self, asker: Asker) -> None:
        """Runs enough of the task to show its longest opening, its tools, and who is asked."""

    def play(self, asker: Asker) -> Played | None:
        """Runs every sample. Returns None if one was halted or has failed."""
