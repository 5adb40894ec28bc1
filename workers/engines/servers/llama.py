"""Speaks llama.cpp's own API, since its OpenAI routes ignore `echo`."""

import re
from collections.abc import Generator
from typing import Any

from evalsweep.workers.encoding import Span
from evalsweep.workers.engines.servers.client import Client, NotText, Rejected, broken_off
from evalsweep.workers.engines.servers.openai import Ask, End, OpenAI, Piece, Scored, logprob
from evalsweep.workers.engines.servers.served import Served

_FORCE = 1000
_NOT_GREEDY = {"temperature", "repetition_penalty", "presence_penalty", "frequency_penalty"}
_ANY_TEXT = r"root ::= [^\x00]*"
"""With this grammar, a token that is drawn and makes no character is drawn again."""
_TRACED = 32
_SOME, _ALL = 512, 1 << 20


class Llama(OpenAI):
    def __init__(self, client: Client, served: Served) -> None:
        super().__init__(client, served)
        self._texts: dict[int, str] = {}

    def tokenize(self, text: str, *, special: bool) -> list[int]:
        body = {"content": text, "add_special": special, "parse_special": True}
        return [int(token) for token in self.client.call("/tokenize", body)["tokens"]]

    def score(self, span: Span, slot: int | None = None) -> Scored:
        """Forces each token in turn by a bias, which leaves the log-probability that is reported untouched."""
        steps = [self._score(span.tokens[:end], span.tokens[end], slot) for end in range(-span.scored, 0)]
        logprobs, greedy, computed = zip(*steps, strict=True)
        return Scored(list(logprobs), all(greedy), sum(computed))

    def trace(self, text: str) -> list[float]:
        chances, _ = self._next(self.tokenize(text, special=True), self._whole_token(), _TRACED, None, cache=False)
        return [logprob(candidate["logprob"]) for candidate in chances["top_logprobs"]]

    def generate(self, ask: Ask) -> Generator[Piece | End, None, None]:
        try:
            yield from self._stream(ask)
        except NotText:
            yield Piece("", is_fresh_start=True)
            if ask.sampling.changed().keys() & _NOT_GREEDY or isinstance(ask.prompt, str):
                yield from self._stream(ask, grammar=_ANY_TEXT)
            else:
                yield from self._spell_out(ask.prompt, ask)

    def _spell_out(self, prompt: list[int], ask: Ask) -> tuple[Piece, End]:
        """Reads the greedy answer off the log-probabilities, token by token."""
        marks = self._marks(ask)
        tokens: list[int] = []
        content = b""
        while len(tokens) < ask.sampling.max_tokens:
            best = self._next(prompt + tokens, self._whole_token(), 1, ask.slot)[0]["top_logprobs"][0]
            piece = bytes(best["bytes"]) or (text if (text := self._text_of(best["id"])) in marks else "").encode()
            # A control token has no bytes, and only the server knows which of them end an answer.
            is_end = (
                not piece
                and not ask.timing
                and self._force(prompt + tokens, best["id"], 0, ask.slot)["stop_type"] == "eos"
            )
            tokens, content = [*tokens, best["id"]], content + piece
            if is_end or any(stop.encode() in content for stop in ask.stop):
                return Piece(content.decode(errors="replace"), tokens), End(False, len(prompt), len(tokens))
        return Piece(content.decode(errors="replace").rstrip("\ufffd"), tokens), End(True, len(prompt), len(tokens))

    def _marks(self, ask: Ask) -> list[str]:
        return re.findall(r"<[^<>]+>|\[[^\[\]]+\]", ask.sampling.think_start + ask.sampling.think_end)

    def _stream(self, ask: Ask, **more: str) -> Generator[Piece | End, None, None]:
        sampling = ask.sampling
        body = {name: getattr(sampling, name) for name in ("temperature", "top_k", "top_p", "min_p")}
        body |= {name: getattr(sampling, name) for name in ("presence_penalty", "frequency_penalty")}
        body |= {"prompt": ask.prompt, "n_predict": sampling.max_tokens, "stop": ask.stop, "seed": ask.seed}
        body |= {"repeat_penalty": sampling.repetition_penalty, "repeat_last_n": -1, "mirostat": 0, "dynatemp_range": 0}
        body |= {"samplers": ["penalties", "temperature", "min_p", "top_k", "top_p"], "id_slot": _slot(ask.slot)}
        # With its prompt cache, a greedy answer can depend on the request before.
        body |= {"cache_prompt": ask.timing, "ignore_eos": ask.timing, "stream": True, "return_tokens": True}
        # It leaves control tokens out of the text, unless they are named.
        body["preserved_tokens"] = self._marks(ask)
        for event in self.client.events("/completion", body | more):
            if event["content"] or event.get("tokens"):
                yield Piece(event["content"], event.get("tokens") or ())
            if event["stop"]:
                yield End(event["stop_type"] == "limit", event["tokens_evaluated"], event["tokens_predicted"])
                return
        raise broken_off()

    def _score(self, prompt: list[int], token: int, slot: int | None) -> tuple[float, bool, int]:
        # It reports nothing of a token that is part of a character. So force another, and look among the rest.
        is_whole, computed = "\ufffd" not in self._text_of(token), 0
        for count in (1, _ALL) if is_whole else (_SOME, _ALL):
            chances, read = self._next(prompt, token if count == 1 else self._whole_token(), count, slot)
            computed += read
            for candidate in (chances, *chances.get("top_logprobs", ())):
                if candidate.get("id") == token:
                    value = logprob(candidate["logprob"])
                    return value, value >= chances["top_logprobs"][0]["logprob"], computed
        raise Rejected(f"the server gave no log-probability for token {token}")

    def _text_of(self, token: int) -> str:
        if token not in self._texts:
            self._texts[token] = self.client.call("/detokenize", {"tokens": [token]})["content"]
        return self._texts[token]

    def _whole_token(self) -> int:
        return self.tokenize("a", special=False)[-1]

    def _next(
        self, prompt: list[int], token: int, count: int, slot: int | None, *, cache: bool = True
    ) -> tuple[dict[str, Any], int]:
        """Returns the log-probabilities of the forced token and of the likeliest, and how many tokens were computed."""
        reply = self._force(prompt, token, count, slot, cache=cache)
        return (reply.get("completion_probabilities") or [{}])[0], reply["timings"]["prompt_n"]

    def _force(self, prompt: list[int], token: int, count: int, slot: int | None, *, cache: bool = True) -> Any:
        body = {"prompt": prompt, "n_predict": 1, "temperature": 0, "logit_bias": [[token, _FORCE]], "n_probs": count}
        body |= {"post_sampling_probs": False, "cache_prompt": cache, "id_slot": _slot(slot), "mirostat": 0}
        body["stop"] = []
        body["response_fields"] = ["completion_probabilities", "tokens_evaluated", "timings", "stop_type"]
        reply = self.client.call("/completion", body)
        if reply["tokens_evaluated"] != len(prompt):
            raise Rejected(f"the server read {reply['tokens_evaluated']:,} of the prompt's {len(prompt):,} tokens")
        return reply


def _slot(slot: int | None) -> int:
    """Names the slot. Left to choose, the server may give one away between two tokens, and compute the prompt again."""
    return -1 if slot is None else slot
