"""Speaks the OpenAI API, as vLLM, SGLang and hosted services do. The other dialects extend this one."""

import math
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple

from evalsweep.tasks.requests import Sampling
from evalsweep.workers.encoding import Span, messages_of
from evalsweep.workers.engines.servers.client import Client, Rejected, broken_off
from evalsweep.workers.engines.servers.served import VLLM, Served

MALFORMED = (LookupError, TypeError, AttributeError, ValueError)

_MOST_STOPS = 4
# vLLM's stand-in for minus infinity. llama.cpp's is lower still.
_NO_NUMBER = -9999


class Ask(NamedTuple):
    prompt: str | list[int]
    sampling: Sampling
    seed: int = 1
    slot: int | None = None
    timing: bool = False
    """To measure speed, the server may use any cache, and goes on to the budget's end."""

    @property
    def stop(self) -> list[str]:
        """Returns no stop strings for a model that reasons, since a server would also stop within the reasoning."""
        return [] if self.sampling.think_end else list(self.sampling.stop)


class Piece(NamedTuple):
    text: str
    tokens: Sequence[int] = ()
    is_fresh_start: bool = False
    """If this is set, the pieces before it are void."""


class End(NamedTuple):
    is_capped: bool
    prompt_tokens: int | None
    tokens: int | None
    token_seconds: float | None = None
    """A server that sends an answer in one piece may say how long each token took."""
    cached_tokens: int = 0
    """The server did not have to compute this many of the prompt's tokens."""
    hidden_tokens: int = 0
    """This many of the answer's tokens were reasoning that the server did not send."""


class Scored(NamedTuple):
    logprobs: list[float]
    is_greedy: bool
    computed: int


def logprob(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not _NO_NUMBER < value < 1e-3:
        raise Rejected(f"the server gave no usable log-probability ({value})")
    return float(value)


def _detail(usage: Mapping[str, Any], total: str, part: str) -> int:
    """Returns a part of one of the usage's totals. A server that does not count it leaves it out, or sends null."""
    count = (usage.get(f"{total}_details") or {}).get(part)
    return min(max(0, count), usage.get(total) or 0) if type(count) is int else 0


class OpenAI:
    """A reply of another shape raises one of `MALFORMED`."""

    def __init__(self, client: Client, served: Served) -> None:
        self.client = client
        self.served = served

    def tokenize(self, text: str, *, special: bool) -> list[int]:
        chat = messages_of(text) if self.served.kind == VLLM else None
        body = {"model": self.served.model} | (chat or {"prompt": text, "add_special_tokens": special})
        return [int(token) for token in self.client.call("/tokenize", body)["tokens"]]

    def score(self, span: Span, slot: int | None = None) -> Scored:
        rows, cached = self.echo(span.tokens)
        if len(rows) != len(span.tokens):
            raise Rejected(f"the server gave {len(rows):,} log-probabilities for {len(span.tokens):,} tokens")
        pairs = [(logprob(value), logprob(max(top.values()))) for value, top in rows[-span.scored :]]
        return Scored([value for value, _ in pairs], all(value >= best for value, best in pairs), len(rows) - cached)

    def echo(self, prompt: str | list[int]) -> tuple[list[tuple[Any, Any]], int]:
        """Returns each prompt token's log-probability with those of the likeliest, and how many tokens were cached."""
        body = {"model": self.served.model, "prompt": prompt, "max_tokens": 1, "temperature": 0}
        reply = self.client.call("completions", body | {"echo": True, "logprobs": 1})
        logprobs, usage = reply["choices"][0]["logprobs"], reply["usage"]
        rows = list(zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True))
        if not 0 <= len(rows) - usage["prompt_tokens"] <= 1:
            raise Rejected("the server gave no log-probabilities for the prompt")
        return rows[: usage["prompt_tokens"]], _detail(usage, "prompt_tokens", "cached_tokens")

    def trace(self, text: str) -> list[float]:
        return [logprob(value) for value, _ in self.echo(text)[0][1:]]

    def generate(self, ask: Ask) -> Generator[Piece | End, None, None]:
        """Yields an answer's pieces, and then its end. Use it within `client.retried`."""
        chat = messages_of(ask.prompt) if isinstance(ask.prompt, str) else None
        path, body = ("chat/completions", chat) if chat else ("completions", {"prompt": ask.prompt})
        reason = None
        usage: dict[str, Any] = {}
        is_reasoning = shows_reasoning = False
        for event in self.client.events(path, body | self._settings(ask)):
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                reason = choice.get("finish_reason") or reason
                message = choice.get("delta") or choice.get("message") or {}
                text = choice.get("text") or message.get("content") or ""
                thought = message.get("reasoning_content") or message.get("reasoning") or ""
                shows_reasoning |= bool(thought)
                if ask.sampling.think_end and (thought or (text and is_reasoning)):
                    # The server has parted the reasoning from the answer, and dropped the marks between them.
                    start = "" if is_reasoning else ask.sampling.think_start
                    end = ask.sampling.think_end if text else ""
                    is_reasoning = not text
                    text = f"{start}{thought}{end}{text}"
                if (tokens := choice.get("token_ids") or ()) or text or thought:
                    yield Piece(text, tokens)
        if reason is None:
            raise broken_off()
        if reason in ("abort", "content_filter", "error"):
            raise Rejected(f"the server ended the answer with '{reason}'")
        yield End(
            reason == "length",
            usage.get("prompt_tokens"),
            usage.get("completion_tokens"),
            cached_tokens=_detail(usage, "prompt_tokens", "cached_tokens"),
            hidden_tokens=0 if shows_reasoning else _detail(usage, "completion_tokens", "reasoning_tokens"),
        )

    def _settings(self, ask: Ask) -> dict[str, Any]:
        """Returns the request's fields. Neutral values are sent too, since a server fills in defaults of its own."""
        sampling, fields = ask.sampling, self.served.fields
        is_newer = fields in ("reasoning", "untuned")
        budget = "max_completion_tokens" if is_newer else "max_tokens"
        body: dict[str, Any] = {"model": self.served.model, budget: sampling.max_tokens, "stream": True}
        body["temperature"] = sampling.temperature
        for name in ("top_p", "presence_penalty", "frequency_penalty"):
            # Such a server rejects even the neutral value. Any other is sent, so that it is never silently dropped.
            if fields != "untuned" or name in sampling.changed():
                body[name] = getattr(sampling, name)
        body |= {"seed": ask.seed} if sampling.temperature and fields != "basic" else {}
        body |= {"stop": ask.stop[:_MOST_STOPS]} if ask.stop and not is_newer else {}
        body |= {} if fields == "basic" else {"stream_options": {"include_usage": True}}
        if fields == "extended":
            body |= {"top_k": sampling.top_k or -1, "min_p": sampling.min_p, "ignore_eos": ask.timing}
            body |= {name: getattr(sampling, name) for name in ("repetition_penalty", "skip_special_tokens")}
        if self.served.kind == VLLM:
            body |= {"return_token_ids": True, "spaces_between_special_tokens": False}
        elif not math.isclose(sampling.repetition_penalty, 1):
            body["repeat_penalty"] = sampling.repetition_penalty  # For llama.cpp behind a gateway.
        return body
