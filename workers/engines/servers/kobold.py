"""KoboldCpp takes one text prompt at a time, gives no log-likelihoods, and cuts a long prompt without a word."""

import dataclasses
import re
from collections.abc import Generator

from evalsweep.workers.engines.servers.client import Rejected
from evalsweep.workers.engines.servers.openai import Ask, End, OpenAI, Piece
from evalsweep.workers.engines.servers.served import Served

_SEEDS = 999_999


class Kobold(OpenAI):
    def with_habits(self, text: str) -> Served:
        """Finds out what it does with BOS, which differs between versions and models, by having it read the text."""
        counted, plain = (len(self._count(text, special=special)) for special in (True, False))
        body = {"prompt": text, "max_tokens": 1, "temperature": 0, "seed": 1}
        (reply,) = self.client.retried(lambda: list(self.client.events("completions", body)))
        if (read := reply["usage"]["prompt_tokens"]) < counted - 1:
            raise Rejected(f"KoboldCpp cut the prompt to {read:,} of its {counted:,} tokens")
        return dataclasses.replace(self.served, adds_bos=read >= counted, counts_without_bos=plain < counted)

    def tokenize(self, text: str, *, special: bool) -> list[int]:
        return self._tokenize(text, with_bos=special and self.served.adds_bos)[0]

    def generate(self, ask: Ask) -> Generator[Piece | End, None, None]:
        assert isinstance(ask.prompt, str) and self.served.window
        sampling, prompt, window = ask.sampling, ask.prompt, self.served.window
        tokens, doubt = self._tokenize(prompt, with_bos=self.served.adds_bos)
        is_doubled = self.served.adds_bos and tokens[:1] == tokens[1:2]
        if is_doubled and (mark := re.match(r"<[^<>]+>|\[[^\[\]]+\]", prompt)):
            prompt, tokens = prompt[mark.end() :], tokens[1:]  # It has put its own BOS before the template's.
        if len(tokens) + sampling.max_tokens > window:
            raise Rejected(
                f"KoboldCpp would cut the prompt: {len(tokens):,} tokens, and {sampling.max_tokens:,} for the answer, "
                f"exceed its context of {window:,}"
            )
        body = {name: getattr(sampling, name) for name in ("max_tokens", "temperature", "top_k", "top_p", "min_p")}
        body |= {"prompt": prompt, "stop": ask.stop, "presence_penalty": sampling.presence_penalty}
        body |= {"rep_pen": sampling.repetition_penalty, "rep_pen_range": window, "max_context_length": window}
        # A seed of 0 means a random one.
        body |= dict.fromkeys(("seed", "sampler_seed"), 1 + ask.seed % _SEEDS)
        body |= {"render_special": not sampling.skip_special_tokens, "ban_eos_token": ask.timing}
        (reply,) = self.client.events("completions", body)
        choice = reply["choices"][0]
        read, written = reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]
        if read < len(tokens) - doubt:
            raise Rejected(f"KoboldCpp cut the prompt to {read:,} of its {len(tokens):,} tokens")
        yield Piece(choice["text"])
        last = self.client.ask("/api/extra/perf")
        seconds = last["last_eval"] / 1000 if last.get("last_token_count") == written else None
        # It says `length` after a stop string too.
        yield End(written >= sampling.max_tokens and choice["finish_reason"] == "length", read, written, seconds)

    def _tokenize(self, text: str, *, with_bos: bool) -> tuple[list[int], int]:
        """Returns the tokens, and by how many their number may be off. It counts 0 for a text of 50,000 or more."""
        tokens = self._count(text, special=with_bos or not self.served.counts_without_bos)
        if tokens or len(text) < 2:
            return tokens if with_bos or self.served.counts_without_bos else tokens[1:], 0
        first, first_doubt = self._tokenize(text[: len(text) // 2], with_bos=with_bos)
        second, second_doubt = self._tokenize(text[len(text) // 2 :], with_bos=False)
        return first + second, first_doubt + second_doubt + 2

    def _count(self, text: str, *, special: bool) -> list[int]:
        reply = self.client.call("/api/extra/tokencount", {"prompt": text} | ({} if special else {"special": False}))
        return list(reply["ids"]) if reply["value"] else []
