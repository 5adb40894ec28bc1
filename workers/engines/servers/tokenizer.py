"""Offers a server's tokenizer and chat template, with as much of transformers' interface as we use."""

import math
from types import SimpleNamespace
from typing import Any

from evalsweep.tasks.errors import InputError, Unsuited
from evalsweep.workers.engines.servers.client import Rejected
from evalsweep.workers.engines.servers.openai import MALFORMED, OpenAI

_BYTES_A_TOKEN = 4
_SOME_TEXT = "Which of these answers would most people give, and which would the rest?"


class ServerTokenizer:
    """Where the server has no tokenizer, this only guesses a text's length, by which work is shared out."""

    def __init__(self, server: OpenAI, add_bos_token: bool | None) -> None:
        self._server = server
        self._adds_bos = bool(add_bos_token)
        self.chat_template = server.served.template
        self.bos_token, self.eos_token = server.served.bos, server.served.eos
        self.bos_token_id, self.eos_token_id = map(self._id, (self.bos_token, self.eos_token))

    def __call__(self, texts: str | list[str], add_special_tokens: bool = True, **_: Any) -> Any:
        if isinstance(texts, str):
            return SimpleNamespace(input_ids=self._tokens(texts, add_special_tokens))
        return {"input_ids": [self._tokens(text, add_special_tokens) for text in texts]}

    def decode(self, token: int) -> str | None:
        return self.bos_token if token == self.bos_token_id else self.eos_token

    def get_chat_template(self, tools: Any = None) -> str:
        return self.chat_template or ""

    def apply_chat_template(self, messages: list[dict[str, str]], tokenize: bool, **settings: Any) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        template = settings.pop("chat_template", self.get_chat_template())
        if self.eos_token is None and "eos_token" in template:
            raise Unsuited("its chat template needs an end token that the server does not name.", "Use --tokenizer.")
        # A server that does not name its BOS adds it itself.
        marks = {"bos_token": self.bos_token or "", "eos_token": self.eos_token}
        return str(render_jinja_template([messages], chat_template=template, **marks, **settings)[0][0])

    def _id(self, mark: str | None) -> int | None:
        tokens = self._tokens(mark, False) if mark else []
        return tokens[0] if len(tokens) == 1 else None

    def _tokens(self, text: str, special: bool) -> list[int]:
        if not self._server.served.tokenizes:
            return [0] * math.ceil(len(text.encode(errors="replace")) / _BYTES_A_TOKEN)
        try:
            tokens = self._server.tokenize(text, special=special)
        except InputError as error:
            raise Unsuited(error.cause, error.remedy) from None
        except (Rejected, *MALFORMED) as error:
            raise Unsuited(
                f"the server could not tokenize a text ({error}).", "Check it, or use --tokenizer."
            ) from None
        first = self.bos_token_id if special and self._adds_bos else None
        return tokens if first is None or tokens[:1] == [first] else [first, *tokens]


def check_tokenizer(server: OpenAI, tokenizer: Any) -> None:
    """Refuses another model's tokenizer, whose ids would be scored like any. Two readings of one may differ a bit."""
    if server.served.tokenizes:
        local = set(tokenizer.encode(_SOME_TEXT, add_special_tokens=False))
        if len(local & set(server.tokenize(_SOME_TEXT, special=False))) < 0.7 * len(local):
            raise Unsuited("its tokenizer is not that of the model being served.", "Correct -c or --tokenizer.")
