"""Turns requests into tokens exactly as lm-eval's vLLM backend does, and fits them to the window."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from evalsweep.tasks.errors import Unsuited
from evalsweep.tasks.requests import Request
from evalsweep.workers import prefixes
from evalsweep.workers.template_date import fixed_date_settings

_CHAT_MARK = '{"chat for a server": '


class Span(NamedTuple):
    """Holds tokens for the model, of which the last `scored` are the continuation."""

    tokens: list[int]
    scored: int = 0


def load_tokenizer(folder: Path, *, trust_remote_code: bool, add_bos_token: bool | None = None) -> Any:
    from transformers import AutoTokenizer

    if (folder / "tekken.json").exists() and not (folder / "tokenizer.json").exists():
        from transformers.integrations.mistral import convert_tekken_tokenizer

        # `AutoTokenizer` would read this file without its BOS and EOS. Mistral's models always begin with BOS.
        tokenizer = convert_tekken_tokenizer(str(folder / "tekken.json"))
        tokenizer.add_bos_token = add_bos_token is not False
        return tokenizer
    policy = {} if add_bos_token is None else {"add_bos_token": add_bos_token}
    # Beside a tekken.json, transformers would otherwise take Mistral's own tokenizer wherever vLLM has brought that
    # along. It has no chat template, and reads special tokens as plain text.
    return AutoTokenizer.from_pretrained(
        folder, trust_remote_code=trust_remote_code, local_files_only=True, mistral_format=False, **policy
    )


def as_messages(messages: list[dict[str, str]], think: bool | None = None) -> str:
    """Returns the prompt for a server that applies its own chat template."""
    switch = {} if think is None else {"chat_template_kwargs": _thinking_switch(think)}
    return f"{_CHAT_MARK}{json.dumps({'messages': messages, **switch}, ensure_ascii=False)}}}"


def messages_of(prompt: str) -> dict[str, Any] | None:
    return json.loads(prompt[len(_CHAT_MARK) : -1]) if prompt.startswith(_CHAT_MARK) else None


def _thinking_switch(think: bool | None) -> dict[str, bool]:
    """Returns the template settings for thinking. Qwen and GLM read the first, DeepSeek and Granite the second."""
    return {} if think is None else {"enable_thinking": think, "thinking": think}


class Encoder:
    def __init__(
        self, tokenizer: Any, add_bos_token: bool | None = None, *, server_renders: bool = False, splices: bool = True
    ) -> None:
        """With `splices`, a prefix that texts share is tokenised once. That is exact only for byte-pair encoding."""
        self.tokenizer = tokenizer
        self.server_renders = server_renders
        self._special = add_bos_token is not False
        bos = tokenizer.bos_token_id
        self._prefix: int | None = tokenizer.eos_token_id if bos is None else bos
        self._prefix_text = None if self._prefix is None else tokenizer.decode(self._prefix)
        model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
        self._splices = splices and type(model).__name__ == "BPE"

    def chat(
        self,
        messages: list[dict[str, Any]],
        add_generation_prompt: bool = True,
        think: bool | None = None,
        tools: list[Any] | None = None,
    ) -> str:
        import jinja2

        if self.server_renders and not add_generation_prompt:
            raise Unsuited(
                "the task begins the answer, which the server's chat API cannot go on with.", "Use --no-chat."
            )
        if self.server_renders:
            return as_messages(messages, think)
        if not self.tokenizer.chat_template:
            raise Unsuited(
                "its tokenizer has no chat template.", "Leave out --chat, or name one that has with --tokenizer."
            )
        offered = {"tools": tools} if tools else {}
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                **offered,
                **fixed_date_settings(self.tokenizer.get_chat_template(**offered)),
                **_thinking_switch(think),
            )
        except jinja2.TemplateError as error:
            raise Unsuited(
                f"its chat template refuses the prompt ({error}).", "Leave out --system or --chat."
            ) from error
        return text

    def encode(self, texts: Iterable[str]) -> dict[str, list[int]]:
        """Returns each distinct text's tokens. One that starts with BOS, as chat templates do, gets no second."""
        distinct = list(dict.fromkeys(texts))
        tokens = self._encode_pieces((text, self._takes_special(text)) for text in distinct)
        return {text: tokens[text, self._takes_special(text)] for text in distinct}

    def spans(self, requests: Sequence[Request]) -> list[list[Span]]:
        """Returns what the model is run on for each request: one span, or one per window of a long document."""
        blocks = prefixes.shared_prefixes({_context(request) for request in requests})
        tokens = self.encode(blocks.values())
        tokens |= self._encode_after(blocks, tokens)
        choices = [request for request in requests if request.kind == "loglikelihood"]
        tokens |= self._encode_after(
            {choice.prompt + choice.continuation: _context(choice) for choice in choices}, tokens
        )
        return [self._spans(request, tokens) for request in requests]

    def _encode_after(self, prefix_of: Mapping[str, str], encoded: Mapping[str, list[int]]) -> dict[str, list[int]]:
        """Encodes texts that each begin with a known prefix, without tokenising all of that again."""
        new = {text: prefix for text, prefix in prefix_of.items() if text not in encoded}
        tails = {}
        for text, prefix in new.items():
            if self._splices and len(prefix) >= prefixes.SHORTEST_PREFIX:
                start, special = len(prefix) - prefixes.TAIL_CHARACTERS, self._takes_special(text)
                tails[text] = (prefix[start:], special), (text[start:], special)
        pieces = self._encode_pieces(piece for pair in tails.values() for piece in pair)
        joined = {}
        for text, (tail, longer_tail) in tails.items():
            if spliced := prefixes.splice(encoded[new[text]], pieces[tail], pieces[longer_tail]):
                joined[text] = spliced
        return joined | self.encode(text for text in new if text not in joined)

    def _takes_special(self, text: str) -> bool:
        return self._special and not (self._prefix_text and text.startswith(self._prefix_text))

    def _encode_pieces(self, pieces: Iterable[tuple[str, bool]]) -> dict[tuple[str, bool], list[int]]:
        """Takes pairs of a text and whether it gets the tokenizer's special tokens."""
        distinct = dict.fromkeys(pieces)
        tokens: dict[tuple[str, bool], list[int]] = {}
        for special in (True, False):
            if group := [piece for piece in distinct if piece[1] == special]:
                tokens |= zip(group, self._tokens([text for text, _ in group], special), strict=True)
        return tokens

    def _tokens(self, texts: list[str], special: bool) -> list[list[int]]:
        batch = self.tokenizer(texts, add_special_tokens=special, return_attention_mask=False, verbose=False)
        return list(batch["input_ids"])

    def _prefixed(self, tokens: list[int]) -> list[int]:
        """Puts BOS or EOS first, to condition the first token on, unless the text brings its own."""
        if self._prefix is None:
            raise Unsuited("its tokenizer has no BOS or EOS token to begin an empty prompt with.", "Use --tokenizer.")
        return tokens if tokens[:1] == [self._prefix] else [self._prefix, *tokens]

    def _spans(self, request: Request, tokens: dict[str, list[int]]) -> list[Span]:
        window = request.window
        if request.sampling:
            prompt = tokens[request.prompt] or self._prefixed([])
            return [Span(prompt[request.sampling.max_tokens - window :] if window else prompt)]
        if request.kind == "loglikelihood_rolling":
            whole = self._prefixed(tokens[request.prompt] if request.prompt else [])
            size = window - 2 if window else len(whole)
            ends = [(start, min(start + size, len(whole))) for start in range(1, len(whole), size)]
            return [Span(whole[max(0, end - size - 1) : end], end - start) for start, end in ends]
        if context := _context(request):
            before = tokens[context] or self._prefixed([])
            after = tokens[request.prompt + request.continuation][len(tokens[context]) :]
        else:
            first, *after = self._prefixed(self._tokens([request.prompt + request.continuation], False)[0])
            before = [first]
        whole = before + after
        return [Span(whole[1 - window :] if window else whole, len(after))]


def _context(request: Request) -> str:
    # Trailing spaces count as the start of the continuation, as they do for lm-eval.
    return request.prompt.rstrip() if request.kind == "loglikelihood" else request.prompt


def fit(request: Request, spans: Sequence[Span], window: int, *, truncate: bool) -> Request:
    """Returns the request as it must be asked in this window. `spans` are those of the request as it stands."""
    length = sum(len(span.tokens) for span in spans)
    cut = dataclasses.replace(request, window=window)
    if request.kind == "loglikelihood_rolling":
        return request if length < window else cut
    too_long = Unsuited(
        f"its prompt has {length:,} tokens, but the window of {window:,} leaves room for {window - 1:,}.",
        "Raise --engine-arg max_model_len, lower --fewshot, or cut prompts with --truncate left.",
    )
    if sampling := request.sampling:
        if length + sampling.max_tokens <= window:
            return request
        if truncate:
            if sampling.max_tokens >= window:
                raise Unsuited(
                    f"an answer of {sampling.max_tokens:,} tokens leaves no prompt in a window of {window:,}.",
                    "Lower --gen max_gen_toks, or leave out --truncate.",
                )
            return cut
        if length >= window:
            raise too_long
        return dataclasses.replace(request, sampling=dataclasses.replace(sampling, max_tokens=window - length))
    scored = spans[0].scored
    if not scored:
        raise Unsuited(
            f"the continuation {request.continuation!r} adds no token to score.", "Correct the task's choices."
        )
    # vLLM generates one token for every request, which takes the window's last place.
    if length < window:
        return request
    if not truncate:
        raise too_long
    if scored >= window - 1:
        raise Unsuited(
            f"its continuation alone has {scored:,} tokens, in a window of {window:,}.",
            "Raise --engine-arg max_model_len.",
        )
    return cut
