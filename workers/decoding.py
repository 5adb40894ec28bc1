"""Turns generated tokens into text, and decides where an answer ends, for every engine alike."""

from collections.abc import Collection
from typing import Any

from evalsweep.tasks.requests import Sampling

_LEAD_IN = 8


class Text:
    """Collects one answer piece by piece. Each piece is searched once, so the cost is linear in the answer."""

    def __init__(self, sampling: Sampling, end: str) -> None:
        """`end` is the text of the token that ends it."""
        self._sampling = sampling
        self._end = end
        self._longest_mark = max(map(len, (*sampling.stop, end, sampling.think_end)))
        self._answer_at = None if sampling.think_end else 0
        """Stop strings apply from here on. It is None while the model may be reasoning."""
        self._pieces: list[str] = []
        self._length = 0
        self._tail = ""
        """A mark may have begun in these last characters."""
        self._opening = ""
        """The first characters that are not blank show whether the model reasons."""
        self._has_reasoned = False
        self.is_ended = False
        self.token_seconds: float | None = None
        """A server that sends an answer whole may say how long each token took."""

    def write(self, piece: str) -> None:
        self._pieces.append(piece)
        self._length += len(piece)
        recent = self._tail + piece
        self._tail = recent[max(0, len(recent) - self._longest_mark) :]
        self.is_ended = bool(self._end) and self._end in recent
        if self._answer_at is None:
            self._answer_at = self._find_answer(piece, recent)
            if self._answer_at == 0:
                recent = "".join(self._pieces)
        if self._answer_at is not None:
            answer = recent[max(0, len(recent) - (self._length - self._answer_at)) :]
            self.is_ended |= any(stop in answer for stop in self._sampling.stop)

    @property
    def settled(self) -> str:
        """Returns the text without what may yet turn out to begin a stop string."""
        text, marks = self.text, (*self._sampling.stop, self._end)
        starts = range(max(0, len(text) - self._longest_mark), len(text))
        return text[: next((at for at in starts if any(mark.startswith(text[at:]) for mark in marks)), len(text))]

    @property
    def text(self) -> str:
        whole = "".join(self._pieces)
        start = len(whole) if self._answer_at is None else self._answer_at
        answer = whole[start:]
        for stop in self._sampling.stop:
            answer = answer.partition(stop)[0]
        text = whole[:start] + answer
        return text.partition(self._end)[0] if self._end else text

    def _find_answer(self, piece: str, recent: str) -> int | None:
        """Returns where the answer begins: after the reasoning and its blank lines, which many tasks would stop at."""
        think_start, think_end = self._sampling.think_start, self._sampling.think_end
        if not self._has_reasoned:
            if think_end not in recent:
                self._opening = (self._opening + piece).lstrip()[: len(think_start)]
                return None if think_start.startswith(self._opening) else 0
            self._has_reasoned, piece = True, recent.partition(think_end)[2]
        return self._length - len(answer) if (answer := piece.lstrip()) else None


class Answer(Text):
    """Collects one answer token by token."""

    def __init__(
        self, tokenizer: Any, prompt: list[int], sampling: Sampling, end_tokens: Collection[int] | None
    ) -> None:
        """With None for its end tokens, it goes on to the end of its budget."""
        super().__init__(sampling, "" if end_tokens is None else tokenizer.eos_token or "")
        # The backend skips transformers' clean-up of spaces, as vLLM does, and is far quicker per call.
        self._decoder = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self._end_tokens = end_tokens or ()
        # A token's text can depend on those before it: SentencePiece drops a space that begins the text.
        self._recent = prompt[-_LEAD_IN:]
        self._shown = len(self._recent)
        self.tokens = 0
        self.finish_reason: str | None = None

    def push(self, token: int) -> None:
        self.tokens += 1
        if token not in self._end_tokens:
            self.write(self._next_piece(token))
        if token in self._end_tokens or self.is_ended:
            self.finish_reason = "stop"
        elif self.tokens >= self._sampling.max_tokens:
            self.finish_reason = "length"

    def _next_piece(self, token: int) -> str:
        self._recent.append(token)
        old, new = self._decode(self._recent[: self._shown]), self._decode(self._recent)
        if len(new) <= len(old) or new.endswith("\ufffd"):
            return ""  # Part of a character, or a skipped token.
        del self._recent[: self._shown]
        self._shown = len(self._recent)
        return new[len(old) :]

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._decoder.decode(tokens, skip_special_tokens=self._sampling.skip_special_tokens)
        return text
