"""Defines what a model is asked, and what it answers."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from evalsweep.tasks.keys import digest

Kind = Literal["loglikelihood", "loglikelihood_rolling", "generate_until"]


@dataclass(frozen=True, slots=True)
class Sampling:
    """Says how an answer is generated. Each default is the field's neutral value."""

    max_tokens: int
    stop: tuple[str, ...] = ()
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    skip_special_tokens: bool = False
    think_end: str = ""
    """This text ends the model's reasoning. Stop strings apply only to the answer after it."""
    think_start: str = ""
    """A model reasons only if it begins with this text. It is empty if the prompt has begun the reasoning."""

    def is_reasoning(self, text: str) -> bool:
        """Tells whether the text so far has not come to its answer."""
        if not self.think_end or self.think_end in text:
            return False
        return self.think_start.startswith(text.lstrip()[: len(self.think_start)])

    def answer(self, text: str) -> str:
        """Returns what is scored of a whole response: nothing, if its reasoning did not end."""
        if self.think_end and self.think_end in text:
            return text.rpartition(self.think_end)[2].lstrip()
        return "" if self.is_reasoning(text) else text

    def changed(self) -> dict[str, Any]:
        """Returns the fields that are not neutral, so that a field added later leaves stored keys valid."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}


@dataclass(frozen=True, slots=True)
class Request:
    kind: Kind
    prompt: str
    """This is the context, or for a rolling log-likelihood the whole document."""
    continuation: str = ""
    sampling: Sampling | None = None
    seed: int | None = None
    """Only a sampled request has the run's seed."""
    repeat: int = 0
    window: int | None = None
    """The model's window is set only where it cuts the prompt or splits a document."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Every request is pickled twice, and a frozen dataclass's own way is several times slower."""
        return Request, (self.kind, self.prompt, self.continuation, self.sampling, self.seed, self.repeat, self.window)

    @property
    def truncated(self) -> bool:
        return self.window is not None and self.kind != "loglikelihood_rolling"

    def key(self) -> str:
        parts: dict[str, Any] = {"kind": self.kind, "prompt": self.prompt}
        if self.continuation:
            parts["continuation"] = self.continuation
        if self.sampling:
            parts["sampling"] = self.sampling.changed()
        if self.seed is not None:
            parts |= {"seed": self.seed, "repeat": self.repeat}
        if self.window is not None:
            parts["window"] = self.window
        return digest(parts)


@dataclass(frozen=True, slots=True)
class Response:
    key: str
    """It answers the request with this key."""
    text: str | None = None
    logprob: float | None = None
    is_greedy: bool | None = None
    finish_reason: str | None = None
    """Generated text ends with `stop`, or with `length` if the budget ran out."""
    tokens: int = 0
    """This many tokens were generated or scored."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Response, (self.key, self.text, self.logprob, self.is_greedy, self.finish_reason, self.tokens)


NOT_A_NUMBER = "the model's output is NaN"
"""A `Failure` with this reason is a sign that the checkpoint has diverged."""


@dataclass(frozen=True, slots=True)
class Failure:
    """Says why a request has no usable response."""

    key: str
    reason: str


def well_formed(text: str) -> str:
    """Joins the halves of each surrogate pair, and replaces a half that stands alone, which no file can hold."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
