"""Checks an engine's shortcuts against its plain path, on made-up tokens, when the engine starts."""

import math
import random
from collections.abc import Sequence
from typing import Protocol

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Failure, Response
from evalsweep.workers.encoding import Span
from evalsweep.workers.engines.base import Settings
from evalsweep.workers.engines.tokens import TokenSequence, scorings


class Runner(Protocol):
    def submit(self, sequences: list[TokenSequence]) -> None: ...

    def step(self) -> None: ...


class Silent:
    """Keeps log-likelihoods and the count of tokens to itself, as the sink of a check."""

    def __init__(self) -> None:
        self.logprobs: dict[str, float] = {}
        self.tokens = 0

    def finish(self, outcome: Response | Failure) -> None:
        logprob = outcome.logprob if isinstance(outcome, Response) else None
        self.logprobs[outcome.key] = math.nan if logprob is None else logprob

    def count(self, tokens: int) -> None:
        self.tokens += tokens

    def count_unshared(self, tokens: int) -> None:
        pass

    def grow(self, answer: object, tokens: object) -> None:
        pass

    def notice(self, text: str) -> None:
        pass


def made_up_spans(settings: Settings, length: int) -> list[Span]:
    """Returns choices after `length` tokens, of one token or with a shared start, and one after a shorter context."""
    rng = random.Random(0)
    a, b, c, *context = (rng.randrange(settings.vocabulary // 2) for _ in range(min(length + 3, settings.window - 1)))
    spans = [Span([*context, *choice], len(choice)) for choice in ([a], [b, c, a], [b, c, b])]
    return [*spans, Span([*context[: len(context) // 4 + 1], b, c, a], 3)] if context else []


def score(runner: Runner, spans: Sequence[Span]) -> list[float]:
    sink = Silent()
    runner.submit([sequence for number, span in enumerate(spans) for sequence in scorings(str(number), [span], sink)])
    while len(sink.logprobs) < len(spans):
        runner.step()
    return [sink.logprobs[str(number)] for number in range(len(spans))]


def unshared(spans: Sequence[Span]) -> int:
    """Returns how many tokens it takes to compute each span alone."""
    return sum(len(span.tokens) - 1 for span in spans)


def check_adapted(base: Sequence[float], adapted: Sequence[float]) -> None:
    """Refuses an adapter without effect. vLLM skips, without a word, one whose module names match nothing."""
    if base == adapted:
        raise InputError(
            "its adapter has no effect: the model's outputs are those of its base.",
            "Check that it was trained, and saved from this base. To score the base, name that with -c.",
        )


def agree(plain: Sequence[float], fast: Sequence[float], settings: Settings) -> bool:
    """Tells whether the numbers agree within rounding. NaN proves nothing, so it never agrees."""
    tolerance = {"float32": 1e-4, "float16": 5e-3}.get(settings.dtype, 2e-2)
    return all(abs(one - other) <= tolerance * max(10, abs(one)) for one, other in zip(plain, fast, strict=True))
