"""Engines on token ids extend this. It turns requests into sequences, and applies windows, seeds and stop strings."""

import itertools
import math
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Failure, Request, Response, Sampling
from evalsweep.workers import devices
from evalsweep.workers.decoding import Answer
from evalsweep.workers.encoding import Encoder, Span, load_tokenizer
from evalsweep.workers.engines.base import Engine, Settings, Shortcut, Sink

_ENCODE_AT_ONCE = 256


@dataclass(slots=True)
class _Total:
    """Sums the log-likelihood of one request over its spans."""

    key: str
    sink: Sink
    spans: int
    tokens: int
    parts: list[float] = field(default_factory=list)
    is_greedy: bool = True

    def add(self, logprob: float, is_greedy: bool) -> None:
        self.parts.append(logprob)
        self.is_greedy &= is_greedy
        if len(self.parts) == self.spans:
            # Sorted, so that the sum does not depend on the order in which windows finish.
            total = sum(sorted(self.parts))
            self.sink.finish(Response(self.key, logprob=total, is_greedy=self.is_greedy, tokens=self.tokens))


@dataclass(slots=True, eq=False)
class Scoring:
    """The engine scores the last `scored` tokens, each given all before it, and calls `finish`."""

    tokens: list[int]
    scored: int
    _total: _Total
    done: bool = False

    def finish(self, logprobs: list[float], is_greedy: bool) -> None:
        self.done = True
        self._total.sink.count_unshared(len(self.tokens) - 1)
        self._total.add(sum(logprobs) if len(logprobs) == self.scored else math.nan, is_greedy)


@dataclass(slots=True, eq=False)
class Generation:
    """The engine continues the tokens, and passes each new one to `push` until the sequence is `done`."""

    tokens: list[int]
    sampling: Sampling
    seed: int
    _key: str
    _answer: Answer
    _sink: Sink
    done: bool = False

    @property
    def generated(self) -> int:
        return self._answer.tokens

    def push(self, token: int) -> None:
        answer = self._answer
        answer.push(token)
        self._sink.grow(answer, (token,))
        if answer.finish_reason:
            self.done = True
            self._sink.count_unshared(len(self.tokens) + answer.tokens - 1)
            self._sink.finish(
                Response(self._key, answer.text, finish_reason=answer.finish_reason, tokens=answer.tokens)
            )

    def fail(self, reason: str) -> None:
        self.done = True
        self._sink.finish(Failure(self._key, reason))


TokenSequence = Scoring | Generation
"""A sequence is an engine's unit of work. A request is one, or one for each window of a long document."""


def scorings(key: str, spans: list[Span], sink: Sink) -> list[TokenSequence]:
    """Returns the sequences whose sum answers one request."""
    total = _Total(key, sink, len(spans), sum(span.scored for span in spans))
    return [Scoring(span.tokens, span.scored, total) for span in spans]


class TokenEngine(Engine):
    """A subclass writes `submit` and `compute`. Tokenising has a thread, so that the device does not wait for it."""

    def __init__(self, folder: Path, settings: Settings, sink: Sink) -> None:
        self.settings = settings
        self.sink = sink
        policy = settings.add_bos_token
        tokenizer = load_tokenizer(folder, trust_remote_code=settings.trust_remote_code, add_bos_token=policy)
        self.encoder = Encoder(tokenizer, policy)
        self._tokeniser = ThreadPoolExecutor(1, "tokeniser")
        self._arriving: deque[Future[list[TokenSequence]]] = deque()
        self._submitted: deque[TokenSequence] = deque()

    @abstractmethod
    def submit(self, sequences: list[TokenSequence]) -> None:
        """Queues sequences for `compute` to work on."""

    @abstractmethod
    def compute(self) -> None:
        """Does a little of the work on the submitted sequences, and counts its tokens with the sink."""

    def add(self, requests: Mapping[str, Request]) -> None:
        self._arriving.append(self._tokeniser.submit(self._tokenise, requests))

    def step(self) -> None:
        while self._submitted and self._submitted[0].done:
            self._submitted.popleft()
        # Only an engine that has nothing else to do waits for the tokenizer.
        while self._arriving and (self._arriving[0].done() or not self._submitted):
            self.submit(sequences := self._arriving.popleft().result())
            self._submitted += sequences
        if self._submitted:
            self.compute()

    def fall_back(self, shortcut: Shortcut, reason: str, notice: str) -> None:
        """Records that a shortcut is off, and says so."""
        self.fallbacks = {**self.fallbacks, shortcut: reason}
        self.sink.notice(notice)

    def torch_device(self) -> str:
        """Returns the device that was asked for, or else the GPU. Taking the CPU in its place is a fallback."""
        import torch

        device = self.settings.arguments.get("device")
        if device not in (None, "cuda") or torch.cuda.is_available():
            return str(device or "cuda")
        fault = devices.unusable_gpu()
        if device:
            raise fault or InputError("device is cuda, but the worker has no GPU.", "Leave out --engine-arg device.")
        if fault:
            cause = fault.cause.rstrip(".")
            self.fall_back("gpu", cause, f"{cause}, so the model runs on the CPU, many times slower.\n{fault.remedy}")
        return "cpu"

    def _tokenise(self, requests: Mapping[str, Request]) -> list[TokenSequence]:
        items = iter(requests.items())
        sequences: list[TokenSequence] = []
        while chunk := dict(itertools.islice(items, _ENCODE_AT_ONCE)):
            for (key, request), spans in zip(chunk.items(), self.encoder.spans(list(chunk.values())), strict=True):
                sequences += self._sequences(key, request, spans)
        return sequences

    def _sequences(self, key: str, request: Request, spans: list[Span]) -> Iterator[TokenSequence]:
        if spans and (highest := max(max(span.tokens) for span in spans)) >= self.settings.vocabulary:
            self.sink.finish(Failure(key, f"the tokenizer gives token {highest}, which the model does not have"))
        elif request.sampling:
            prompt = spans[0].tokens
            ends = None if self.settings.timing else self.settings.end_tokens
            answer = Answer(self.encoder.tokenizer, prompt, request.sampling, ends)
            # From the key, so that the answer does not depend on the worker or on what else is in the batch.
            yield Generation(prompt, request.sampling, int(key[:15], 16), key, answer, self.sink)
        elif spans:
            yield from scorings(key, spans, self.sink)
        else:
            self.sink.finish(Response(key, logprob=0.0, is_greedy=True))  # An empty document.
