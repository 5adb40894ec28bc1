"""Defines the calls that run inside an `EngineProcess`, beside its engine."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from evalsweep.orchestrator.plan.limits import Limits
from evalsweep.orchestrator.plan.probe import TokenizerSource
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Failure, Request, Response
from evalsweep.workers.checkpoint import files
from evalsweep.workers.checkpoint.files import Digest, File
from evalsweep.workers.checkpoint.links import links_folder
from evalsweep.workers.decoding import Text
from evalsweep.workers.encoding import fit
from evalsweep.workers.engines import engine_class
from evalsweep.workers.engines.base import Engine, Settings


@dataclass(slots=True)
class Reply:
    """Holds an answer as far as it has come, with its timings."""

    text: str = ""
    ids: list[int] = field(default_factory=list)
    prompt_tokens: int = 0
    tokens: int = 0
    finish_reason: str | None = None
    """It is None until the answer has ended."""
    first_token_seconds: float | None = None
    token_seconds: float | None = None
    """It is the mean time of the tokens after the first."""

    @property
    def prompt_rate(self) -> float | None:
        return self.prompt_tokens / self.first_token_seconds if self.first_token_seconds else None

    @property
    def rate(self) -> float | None:
        return 1 / self.token_seconds if self.token_seconds else None


class _Listener:
    """Receives the engine's output for one request at a time, and notes when each piece came."""

    def __init__(self) -> None:
        self.notices: list[str] = []
        self.begin()

    def begin(self) -> None:
        self._answer: Text | None = None
        self._ids: list[int] = []
        self._times: list[float] = []
        self._unshared = 0
        self._outcome: Response | Failure | None = None
        self._started = time.perf_counter()

    def grow(self, answer: Text, tokens: Sequence[int]) -> None:
        if answer is not self._answer:  # A server's answer begins again when it is retried.
            self._answer, self._ids, self._times = answer, [], []
        self._times.append(time.perf_counter())
        self._ids += tokens

    def finish(self, outcome: Response | Failure) -> None:
        self._outcome = outcome

    def count(self, tokens: int) -> None:
        pass

    def count_unshared(self, tokens: int) -> None:
        self._unshared += tokens

    def notice(self, text: str) -> None:
        self.notices.append(text)

    def reply(self) -> Reply:
        if isinstance(outcome := self._outcome, Failure):
            raise InputError(f"it gave no answer ({outcome.reason}).", "Check the checkpoint and its settings.")
        if outcome is None:
            return Reply(self._answer.settled if self._answer else "")
        times = self._times
        later_tokens = max(0, outcome.tokens - 1)
        ids = self._ids if len(self._ids) == outcome.tokens else []  # llama.cpp leaves out the parts of characters.
        reply = Reply(outcome.text or "", ids, self._unshared - later_tokens, outcome.tokens, outcome.finish_reason)
        if len(times) > 1 and later_tokens:
            reply.token_seconds = (times[-1] - times[0]) / later_tokens
        elif self._answer and later_tokens:
            reply.token_seconds = self._answer.token_seconds
        # An answer that came in one piece, and untimed, does not show when it began.
        if times and (reply.token_seconds or not later_tokens):
            first_token_at = times[-1] - later_tokens * (reply.token_seconds or 0)
            reply.first_token_seconds = max(0, first_token_at - self._started) or None
        return reply

    @property
    def is_done(self) -> bool:
        return self._outcome is not None


_listener = _Listener()
_engines: list[Engine] = []


@dataclass(frozen=True, slots=True)
class RenderPrompt:
    """Returns the request as it fits the window, and its prompt's tokens."""

    request: Request
    tokenizer: TokenizerSource
    window: int
    limits: Limits
    messages: list[dict[str, str]] | None = None
    """In a chat, these messages come before the prompt."""
    think: bool | None = None
    length: int | None = None
    """The text is cut to this many tokens."""

    def run(self) -> tuple[Request, list[int]]:
        encoder = self.tokenizer.encoder()
        text = self.request.prompt
        if self.length:
            short, long = 1, len(text)
            while short < long:
                middle = (short + long + 1) // 2
                if len(encoder.encode([start := text[:middle]])[start]) <= self.length:
                    short = middle
                else:
                    long = middle - 1
            text = text[:short]
        if self.messages is not None:
            text = encoder.chat([*self.messages, {"role": "user", "content": text}], think=self.think)
        request = dataclasses.replace(self.request, prompt=text)
        (spans,) = encoder.spans([request])
        self.limits.check(request := fit(request, spans, self.window, truncate=False))
        return request, spans[0].tokens


@dataclass(frozen=True, slots=True)
class LoadEngine:
    """Starts the engine, and returns its notices and versions."""

    engine: str
    settings: Settings
    files: Mapping[str, File]
    digests: Mapping[str, Digest]
    scratch: Path

    def run(self) -> tuple[list[str], dict[str, str]]:
        files.link(self.files, folder := links_folder(self.scratch, self.digests))
        _engines.append(engine_class(self.engine)(folder, self.settings, _listener))
        files.check_unchanged({name: file for name, file in self.files.items() if name in self.digests}, self.digests)
        return _listener.notices, dict(_engines[0].versions)


@dataclass(frozen=True, slots=True)
class Generate:
    """Begins to answer the request, or without one goes on with the last, for about `seconds`."""

    request: Request | None
    seconds: float

    def run(self) -> Reply:
        if self.request:
            _listener.begin()
            _engines[0].add({self.request.key(): self.request})
        deadline = time.monotonic() + self.seconds
        while not _listener.is_done and time.monotonic() < deadline:
            _engines[0].step()
        return _listener.reply()
