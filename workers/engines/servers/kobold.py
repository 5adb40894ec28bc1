"""KoboldCpp takes one text prompt at a time, gives no log-likelihoods, and cuts a long prompt without a word."""

import re
from collections.abc import Generator

from evalsweep.workers.engines.servers.client import Rejected
from evalsweep.workers.engines.servers.openai import Ask, End, OpenAI, Piece

_SEEDS = 999_999


class Kobold(OpenAI):
    def tokenize(self, text: str, *, special: bool) -> list[int]:
        tokens, _ = self._tokenize(text)
        return tokens if special else tokens[1:]  # It always begins with BOS.

    def generate(self, ask: Ask) -> Generator[Piece | End, None, None]:
        assert isinstance(ask.prompt, str) and self.served.window
        sampling, prompt, window = ask.sampling, ask.prompt, self.served.window
        tokens, doubt = self._tokenize(prompt)
        if tokens[:1] == tokens[1:2] and (mark := re.match(r"<[^<>]+>|\[[^\[\]]+\]", prompt)):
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
        # It counts a BOS even for a model whose file says to add none, where newer versions do leave it out.
        if read < len(tokens) - doubt - 1:
            raise Rejected(f"KoboldCpp cut the prompt to {read:,} of its {len(tokens):,} tokens")
        yield Piece(choice["text"])
        last = self.client.ask("/api/extra/perf")
        seconds = last["last_eval"] / 1000 if last.get("last_token_count") == written else None
        # It says `length` after a stop string too.
        yield End(written >= sampling.max_tokens and choice["finish_reason"] == "length", read, written, seconds)

    def _tokenize(self, text: str) -> tuple[list[int], int]:
        """Returns the tokens, and by how many their number may be off. It counts 0 for a text of 50,000 or more."""
        reply = self.client.call("/api/extra/tokencount", {"prompt": text})
        if reply["value"] or len(text) < 2:
            return list(reply["ids"]), 0
        (first, first_doubt), (second, second_doubt) = map(
            self._tokenize, (text[: len(text) // 2], text[len(text) // 2 :])
        )
        return first + second[1:], first_doubt + second_doubt + 2
