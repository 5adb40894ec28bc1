"""Describes where a server is, and what probing has found it able to do."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import urlsplit

LLAMA, KOBOLD, VLLM, OTHER = "llama.cpp", "KoboldCpp", "vLLM", "the server"

TOLERANCE = 0.001

Fields = Literal["extended", "openai", "reasoning", "basic", "untuned"]
"""Says which fields a request may have: vLLM's too, OpenAI's, those of its newer models, those of the oldest servers,
or those of its newer models without `top_p` and the penalties."""


@dataclass(frozen=True, slots=True)
class Address:
    url: str
    """It is that of the OpenAI API."""
    key_name: str = "OPENAI_API_KEY"
    timeout: float = 300
    """A reply may be silent for this many seconds."""
    patience: float = 300
    """The server may be busy or away for this many seconds."""

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    def __str__(self) -> str:
        parts = urlsplit(self.url)
        return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


@dataclass(frozen=True, slots=True)
class Trace:
    """Records how a server answers one fixed prompt, since it reports neither its weights' hash nor their precision."""

    logprobs: list[float]
    noise: float
    """Two tries lay this far apart."""
    text: str | None
    """Where there are no log-probabilities, it is the greedy answer, if two tries gave the same."""

    @property
    def is_steady(self) -> bool:
        return bool(self.logprobs) or self.text is not None

    def distance(self, other: "Trace") -> float:
        if self.logprobs or other.logprobs:
            return gap(self.logprobs, other.logprobs)
        return 0 if self.text == other.text else math.inf

    def matches(self, other: "Trace", tolerance: float) -> bool:
        return self.distance(other) <= max(tolerance, 2 * self.noise, 2 * other.noise)


def gap(one: list[float], other: list[float]) -> float:
    if len(one) != len(other):
        return math.inf
    return statistics.fmean(abs(a - b) for a, b in zip(one, other, strict=True)) if one else 0


@dataclass(frozen=True, slots=True)
class Served:
    kind: str
    model: str
    reported: Mapping[str, Any] = field(default_factory=dict)
    """This is all that it says of its weights."""
    version: str | None = None
    window: int | None = None
    slots: int | None = None
    """It works on this many requests at once."""
    template: str | None = None
    bos: str | None = None
    eos: str | None = None
    tokenizes: bool = False
    completes: bool = True
    """A server that does not continue a text takes only a chat's messages."""
    takes_ids: bool = False
    scores: bool = False
    """It is set if the server gives exact log-likelihoods."""
    fields: Fields = "extended"
    trace: Trace | None = None
    always_samples: bool = False
    """OpenAI's reasoning models, for example, take no temperature but 1."""
    adds_bos: bool = True
    """KoboldCpp may count a BOS that it does not put before the prompt."""
    counts_without_bos: bool = False
    """Newer versions of KoboldCpp can be asked to leave that BOS out of a count."""

    @property
    def unsupported(self) -> tuple[str, ...]:
        """Returns the generation settings that it would refuse, or ignore."""
        if self.kind == KOBOLD:
            return ("frequency_penalty",)
        names = [] if self.fields == "extended" else ["top_k", "min_p", "repetition_penalty"]
        names += ["top_p", "presence_penalty", "frequency_penalty"] if self.fields == "untuned" else []
        return (*names, "temperature") if self.always_samples else tuple(names)
