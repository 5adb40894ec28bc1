"""Has a server answer one request, and checks that it read the whole prompt."""

import contextlib
import math
from typing import NamedTuple

from evalsweep.tasks.requests import Failure, Request, Response, Sampling
from evalsweep.workers.decoding import Text
from evalsweep.workers.encoding import Encoder, Span, messages_of
from evalsweep.workers.engines.base import Settings, Sink
from evalsweep.workers.engines.servers.client import Rejected
from evalsweep.workers.engines.servers.openai import MALFORMED, Ask, End, OpenAI
from evalsweep.workers.engines.servers.served import KOBOLD, VLLM
from evalsweep.workers.errors import explain


class Answered(NamedTuple):
    outcome: Response | Failure
    computed: int = 0
    unshared: int = 0


class Answerer:
    """Answers requests on any number of threads. Of the sink it calls only `grow`."""

    def __init__(self, server: OpenAI, encoder: Encoder, settings: Settings, sink: Sink) -> None:
        self._server = server
        self._can_count = settings.has_tokenizer or server.served.tokenizes
        self._timing = settings.timing
        self._sink = sink
        self._end = "" if settings.timing else encoder.tokenizer.eos_token or ""
        self._replies = server.client.replies
        tokenizer = encoder.tokenizer
        adds_bos = self._can_count and encoder.encode(["a"])["a"][0] == tokenizer.bos_token_id
        self._doubled_bos: str = tokenizer.bos_token if adds_bos and server.served.kind != KOBOLD else ""
        """A server would add this a second time to a text that begins with it."""

    def has_advanced(self) -> bool:
        before, self._replies = self._replies, self._server.client.replies
        return before != self._replies

    def answer(self, key: str, request: Request, spans: list[Span], slot: int) -> Answered:
        try:
            if request.sampling:
                return self._generate(key, request, request.sampling, spans[0].tokens, slot)
            parts = [self._server.score(span, slot) for span in spans]
        except Rejected as rejection:
            return Answered(Failure(key, str(rejection)))
        except MALFORMED as error:
            return Answered(Failure(key, f"the server's reply lacks what was asked for ({explain(error)})"))
        total = sum(sum(part.logprobs) for part in parts)
        tokens = sum(span.scored for span in spans)
        response = Response(key, logprob=float(total), is_greedy=all(part.is_greedy for part in parts), tokens=tokens)
        return Answered(response, sum(part.computed for part in parts), sum(len(span.tokens) - 1 for span in spans))

    def _generate(self, key: str, request: Request, sampling: Sampling, tokens: list[int], slot: int) -> Answered:
        chat = messages_of(request.prompt)
        as_ids = self._can_count and self._server.served.takes_ids and chat is None
        prompt = tokens if as_ids else request.prompt.removeprefix(self._doubled_bos)
        ask = Ask(prompt, sampling, int(key[:7], 16), slot, self._timing)
        text, end = self._server.client.retried(lambda: self._read(ask))
        # Another tokenizer may count somewhat less, but hardly fewer tokens than there are words.
        contents = [message["content"] for message in chat["messages"]] if chat else [request.prompt]
        words = sum(len(content.split()) for content in contents)
        is_counted = self._can_count and (not chat or self._server.served.kind == VLLM)
        fewest = (0.9 * len(tokens) if is_counted else 0.95 * words) - 8
        read = len(tokens) if end.prompt_tokens is None else end.prompt_tokens
        if read < (len(tokens) if as_ids else fewest):
            raise Rejected(f"the server cut the prompt to {read:,} tokens")
        reason = "length" if end.is_capped and not text.is_ended else "stop"
        # A rate is timed from the first piece of text, which comes after any hidden reasoning.
        written = (end.tokens or 0) - (end.hidden_tokens if self._timing else 0)
        response = Response(key, text.text, finish_reason=reason, tokens=written)
        unshared = read + max(0, written - 1)
        return Answered(response, unshared - end.cached_tokens, unshared)

    def _read(self, ask: Ask) -> tuple[Text, End]:
        text, count = Text(ask.sampling, self._end), 0
        with contextlib.closing(self._server.generate(ask)) as pieces:
            for piece in pieces:
                if isinstance(piece, End):
                    if piece.is_capped and (piece.tokens or math.inf) < ask.sampling.max_tokens and not text.is_ended:
                        raise Rejected(f"the server ended the answer at {piece.tokens:,} tokens, short of its budget")
                    text.token_seconds = piece.token_seconds
                    return text, piece._replace(tokens=count) if piece.tokens is None else piece
                if piece.is_fresh_start:
                    text, count = Text(ask.sampling, self._end), 0
                    continue
                count += len(piece.tokens) or 1
                if not text.is_ended:
                    text.write(piece.text)
                    self._sink.grow(text, piece.tokens)
                # The server was given no stop strings. Only with token ids is its count of the prompt not needed.
                if text.is_ended and ask.sampling.think_end and isinstance(ask.prompt, list):
                    break
        return text, End(False, None, count)
