"""Answers a dialogue's chats within its process: from the store where it can, and else through the driver.

Only one role's engine is at hand during a pass. A thread that needs another's is halted, and goes on in a later pass.
"""

import asyncio
import threading
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import NamedTuple

from evalsweep.orchestrator.forks import Note
from evalsweep.orchestrator.history.excerpts import end
from evalsweep.orchestrator.plan.speakers import Voice, as_the_judges
from evalsweep.orchestrator.store.replies import Finder
from evalsweep.tasks.dialogues.protocol import Chat, Halted, Reply, Role, Thread
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Failure, Request, Response

_EXPECTED_ANSWER = 512
_MOST_REPEATS = 4096


class Ask(NamedTuple):
    """A pass sends the driver lists of these, and gets back lists of responses and failures."""

    key: str
    request: Request
    tokens: int
    """This has an allowance for the answer."""
    thread: Thread


@dataclass(slots=True)
class Exchange:
    """This is one answered chat."""

    role: Role
    place: str
    """It names the thread, the chat, and how often the thread had asked that before."""
    reply: Reply
    response: Response
    prompt: str | None
    """Only a thread's first is kept, since each later one repeats all that came before."""
    is_truncated: bool = False


@dataclass(slots=True)
class Standing:
    """Says how far a pass has come."""

    awaited: dict[Role, set[str]] = field(default_factory=dict)
    """It has the keys of the requests at which threads were halted for want of an engine."""
    unanswered: list[str] = field(default_factory=list)
    """It has the reason of each request that the engine failed."""
    errors: list[InputError] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    """These verdicts could not be read."""
    rejected: set[str] = field(default_factory=set)
    """These responses of the judge are to be forgotten, so that a rerun asks again."""
    needs_judge: bool = False
    """It is set if the task has asked a judge that was not planned for."""
    asked: int = 0

    @property
    def has_failed(self) -> bool:
        return bool(self.unanswered or self.errors or self.unreadable or self.needs_judge)


class Side(NamedTuple):
    voice: Voice
    stored: Finder


class PassAsker:
    def __init__(
        self, sides: Mapping[Role, Side], live: Role, driver: Connection, recorded: Mapping[str, Exchange] | None
    ) -> None:
        """A checkpoint that is gone has no side. Its exchanges are `recorded` instead, by their places."""
        self._sides = sides
        self._live = live
        self._driver = driver
        self._recorded = recorded
        self._halted: set[Thread] = set()
        self._seen: Counter[tuple[Role, Thread, str]] = Counter()
        self._unsent: list[Ask] = []
        self._awaited: dict[str, Future[Response | Failure]] = {}
        self.standing = Standing()
        self.exchanges: dict[Thread, list[Exchange]] = defaultdict(list)
        self.keys: set[str] = set()
        self.met_window = False
        """It is set if the model's window has changed a request."""
        threading.Thread(target=self._listen, daemon=True).start()

    async def ask(self, role: Role, thread: Thread, chat: Chat) -> Reply:
        if thread in self._halted:
            raise Halted
        chat_key = chat.key()
        earlier = self._seen[role, thread, chat_key]
        self._seen[role, thread, chat_key] += 1
        place = f"{thread.place} {thread.repeat} {chat_key} {earlier}"
        if role in self._sides:
            # A chat that is sampled a second time is to get another answer.
            exchange = await self._exchange(role, thread, chat, thread.repeat + earlier * _MOST_REPEATS, place)
        elif role == "judge":
            self.standing.needs_judge = True
            raise self._halt(thread)
        elif self._recorded and place in self._recorded:
            exchange = self._recorded[place]
        else:
            cause = "the checkpoint is gone, and this judge leads to a turn that it has not answered"
            self.fail(thread, InputError(cause, "Restore the checkpoint."))
            raise Halted
        self.standing.asked += 1
        self.exchanges[thread].append(exchange)
        return exchange.reply

    async def _exchange(self, role: Role, thread: Thread, chat: Chat, repeat: int, place: str) -> Exchange:
        voice, stored = self._sides[role]
        try:
            request, tokens, is_changed = voice.request(chat, repeat)
        except InputError as error:
            error = as_the_judges(error) if role == "judge" else error
            self.fail(thread, error.prefixed(f"sample {thread.place}: "))
            raise Halted from None
        self.met_window |= is_changed and role == "model"
        self.keys.add(key := request.key())
        response: Response | Failure | None = stored.find(key)
        if response is None and role != self._live:
            self.standing.awaited.setdefault(role, set()).add(key)
            raise self._halt(thread)
        if response is None:
            assert request.sampling
            ask = Ask(key, request, tokens + min(request.sampling.max_tokens, _EXPECTED_ANSWER), thread)
            response = await self._from_driver(ask)
        if isinstance(response, Failure):
            self.standing.unanswered.append(response.reason if role == "model" else f"the {role}: {response.reason}")
        if not isinstance(response, Response):
            raise self._halt(thread)
        is_first = role == "model" and not any(exchange.prompt for exchange in self.exchanges[thread])
        reply = voice.reply(chat, request, response, tokens)
        return Exchange(role, place, reply, response, request.prompt if is_first else None, request.truncated)

    def fail(self, thread: Thread, error: InputError) -> bool:
        if thread in self._halted:
            return False
        self._halted.add(thread)
        self.standing.errors.append(error)
        return True

    def reject(self, thread: Thread, verdict: str, chats: Sequence[Chat] | None = None) -> None:
        """A scorer may make a grade of its own out of `Halted`, which is no verdict of the judge's."""
        wanted = {chat.key() for chat in chats or ()}
        judged = [exchange for exchange in self.exchanges[thread] if exchange.role == "judge"]
        keys = {one.response.key for one in judged if chats is None or any(key in one.place for key in wanted)}
        if chats or thread not in self._halted:
            self.standing.unreadable.append(end(" ".join(verdict.split()), 80))
            self.standing.rejected |= keys

    def count_tokens(self, text: str) -> int:
        return (self._sides.get("model") or self._sides["judge"]).voice.count_tokens(text)

    def _halt(self, thread: Thread) -> Halted:
        self._halted.add(thread)
        return Halted()

    async def _from_driver(self, ask: Ask) -> Response | Failure:
        if ask.key not in self._awaited:
            self._awaited[ask.key] = Future()
            if not self._unsent:  # All that is asked in this turn of the event loop goes in one message.
                asyncio.get_running_loop().call_soon(self._send)
            self._unsent.append(ask)
        # One thread that is cancelled must not take the response from others that wait for it.
        return await asyncio.shield(asyncio.wrap_future(self._awaited[ask.key]))

    def _send(self) -> None:
        asks, self._unsent = self._unsent, []
        self._driver.send(Note(asks))

    def _listen(self) -> None:
        while True:
            for outcome in self._driver.recv():
                self._awaited[outcome.key].set_result(outcome)
