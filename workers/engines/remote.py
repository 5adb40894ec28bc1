"""Engines that speak HTTP extend this. It keeps a bounded number of requests under way, each on a thread."""

import contextlib
import math
import threading
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, NamedTuple

from evalsweep.tasks.requests import Request
from evalsweep.workers.encoding import Encoder, Span, load_tokenizer
from evalsweep.workers.engines.base import Engine, Settings, Sink

if TYPE_CHECKING:
    from evalsweep.workers.engines.servers.answering import Answered
    from evalsweep.workers.engines.servers.openai import OpenAI

_WAIT_SECONDS = 0.1


class _Batch(NamedTuple):
    """Holds one request, or the choices of one question, which a server's slot computes on one cached prompt."""

    requests: list[tuple[str, Request, list[Span]]]
    tokens: int


class RemoteEngine(Engine):
    has_deadlines = False
    """Set it if the client gives up on a silent server, so that the worker's watchdog need not."""
    scores_alone = False
    """Set it if nothing else may be under way beside a log-likelihood."""

    def connect(
        self, server: "OpenAI", folder: Path, settings: Settings, sink: Sink, slots: int, room: float = math.inf
    ) -> None:
        """Sets the engine up for a server that takes `slots` requests, and `room` tokens, at once."""
        from evalsweep.workers.engines.servers.answering import Answerer
        from evalsweep.workers.engines.servers.tokenizer import ServerTokenizer, check_tokenizer

        policy = settings.add_bos_token
        if settings.has_tokenizer:
            tokenizer = load_tokenizer(folder, trust_remote_code=settings.trust_remote_code, add_bos_token=policy)
            check_tokenizer(server, tokenizer)
        else:
            tokenizer = ServerTokenizer(server, policy)
        self._encoder = Encoder(tokenizer, policy)
        self._answerer = Answerer(server, self._encoder, settings, sink)
        self._sink = sink
        self._client = server.client
        self._outages = server.client.outages
        self._slots = slots
        self._free = list(reversed(range(slots)))
        self._room = self._whole_room = room
        self._waiting: deque[tuple[str, Request]] = deque()
        self._next: _Batch | None = None
        self._arrived: SimpleQueue[tuple[Answered, tuple[int, int] | None] | Exception] = SimpleQueue()
        """The threads put each answer here, and with a batch's last the slot and the room that it frees."""
        self._held: list[Answered] = []
        self.capacity = max(self.capacity, 4096 * slots)

    def verify(self) -> None:
        """Raises unless the server, which may have been restarted, still answers as before."""

    def add(self, requests: Mapping[str, Request]) -> None:
        self._waiting += requests.items()

    def step(self) -> None:
        if self._client.outages == self._outages:
            self._dispatch()
        with contextlib.suppress(Empty):
            arrival = self._arrived.get(timeout=_WAIT_SECONDS)
            if isinstance(arrival, Exception):
                raise arrival
            answered, freed = arrival
            self._held.append(answered)
            if freed:  # At once, so that a request which follows this one finds its slot, and its cache.
                self._free.append(freed[0])
                self._room += freed[1]
        if self._client.outages != self._outages and len(self._free) == self._slots:
            # Only now, since other requests in the server's batch would change its numbers a little.
            self.verify()
            self._outages = self._client.outages
        while self._held and self._client.outages == self._outages:
            outcome, computed, unshared = self._held.pop(0)
            self._sink.count(computed)
            self._sink.count_unshared(unshared)
            self._sink.finish(outcome)
        if self.has_deadlines or self._answerer.has_advanced():
            self._sink.count(0)

    def close(self) -> None:
        self._client.close()

    def _dispatch(self) -> None:
        while self._next or self._waiting:
            batch = self._next = self._next or self._take()
            if not self._free or (batch.tokens > self._room and len(self._free) < self._slots):
                return
            self._next = None
            self._room -= batch.tokens
            threading.Thread(target=self._serve, args=(batch, self._free.pop()), daemon=True).start()

    def _take(self) -> _Batch:
        taken = [self._waiting.popleft()]
        first = taken[0][1]
        while self._waiting and not first.sampling:
            following = self._waiting[0][1]
            if following.sampling or following.prompt != first.prompt:
                break
            taken.append(self._waiting.popleft())
        all_spans = self._encoder.spans([request for _, request in taken])
        longest = max((len(span.tokens) for spans in all_spans for span in spans), default=0)
        requests = [(key, request, spans) for (key, request), spans in zip(taken, all_spans, strict=True)]
        size = longest + (first.sampling.max_tokens if first.sampling else 1)
        return _Batch(requests, int(self._whole_room) if self.scores_alone and not first.sampling else size)

    def _serve(self, batch: _Batch, slot: int) -> None:
        try:
            for place, (key, request, spans) in enumerate(batch.requests, 1):
                answered = self._answerer.answer(key, request, spans, slot)
                self._arrived.put((answered, (slot, batch.tokens) if place == len(batch.requests) else None))
        except Exception as error:
            self._arrived.put(error)
