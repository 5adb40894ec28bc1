"""Finds the marks between which a model reasons, in its chat template, its tokenizer or its answers."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from evalsweep.tasks.errors import Unsuited


class Marks(NamedTuple):
    start: str
    """If it is empty, every response begins with reasoning."""
    end: str


USUAL = Marks("<think>", "</think>")
HARMONY = Marks("", "<|channel|>final<|message|>")
TOKEN = "token:"
"""Before a number, this gives a mark by its token's id."""

ALWAYS_EXPECTED = {
    "</think>": USUAL,
    "[/THINK]": Marks("[THINK]", "[/THINK]"),
    "</seed:think>": Marks("<seed:think>", "</seed:think>"),
    "<|channel|>final": HARMONY,
}
"""A template with one of these signs expects reasoning unless it is turned off. Stored request keys depend on that."""

# These follow no rule: Gemma 4's, and Apertus's.
_ODD = (Marks("<|channel>", "<channel|>"), Marks("<|inner_prefix|>", "<|inner_suffix|>"))
_OPENING = re.compile(
    r"[<\[◁][\w|｜▁:]{0,24}?(?:think|thought|reason|scratchpad)[\w|｜▁:]{0,24}[>\]▷]",  # noqa: RUF001
    re.IGNORECASE,
)
_QUESTION = [{"role": "user", "content": "?"}]


def _ends_of(start: str) -> list[str]:
    """Returns the marks that could close this one, the likeliest first."""
    worded = re.sub("begin|start", lambda word: "END" if word[0].isupper() else "end", start, flags=re.IGNORECASE)
    if worded != start:
        return [worded]
    slashed = [f"{start[0]}/{start[1:]}", start.replace("<|", "<|/"), start.replace("<|", "<|end_")]
    return [end for end in slashed if end != start]


def in_text(text: str) -> Marks | None:
    """Returns the first pair of marks that the text has both of."""
    pairs = [*_ODD, *(Marks(start, end) for start in _OPENING.findall(text) for end in _ends_of(start))]
    return next((marks for marks in pairs if marks.start in text and marks.end in text), None)


def opened_by(text: str) -> Marks | None:
    """Returns the marks, if this response begins with an opening one."""
    text = text.lstrip()
    if odd := [marks for marks in _ODD if text.startswith(marks.start)]:
        return odd[0]
    if not (start := _OPENING.match(text)):
        return None
    ends = _ends_of(start[0])
    return Marks(start[0], next((end for end in ends if end in text), ends[0]))


def of_template(template: str, chat: Callable[..., str]) -> Marks | None:
    if known := [marks for sign, marks in ALWAYS_EXPECTED.items() if sign in template]:
        return known[0]
    if found := in_text(template):
        return found
    if not re.search("think|thought|reason", template, re.IGNORECASE):
        return None
    with contextlib.suppress(Unsuited, TypeError, ValueError):
        prompt = chat(_QUESTION, think=True)
        # Olmo 3's template opens the reasoning, and never shows how it ends.
        if (last := _OPENING.findall(prompt)[-1:]) and prompt.rstrip().endswith(last[0]) and "|" not in last[0]:
            return Marks(last[0], _ends_of(last[0])[0])
        return _around_reasoning(prompt, chat)
    return None


def _around_reasoning(prompt: str, chat: Callable[..., str]) -> Marks | None:
    """Has the template write an answer that was reasoned, and reads the marks off that."""
    thought, answer = "The thought", "The answer"
    turn = {"role": "assistant", "content": answer} | dict.fromkeys(("reasoning_content", "reasoning"), thought)
    written = chat([*_QUESTION, turn], add_generation_prompt=False, think=True)
    if not (match := re.search(f"{thought}(.+){answer}", written, re.DOTALL)) or not match[1].strip():
        return None
    shared = len(os.path.commonprefix([prompt, written[: match.start()]]))  # noqa: RUF071
    return Marks(written[shared : match.start()].strip(), match[1].strip())


def of_tokenizer(tokenizer: Any) -> Marks | None:
    """Returns the marks that the tokenizer's description of responses names, or else those among its added tokens."""
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    for field in (fields[name] for name in ("thinking", "reasoning_content", "reasoning") if name in fields):
        if isinstance(start := field.get("open"), str) and isinstance(end := field.get("close"), str):
            return Marks(start.strip(), end.strip())
    added: dict[str, int] = getattr(tokenizer, "get_added_vocab", dict)()
    return USUAL if USUAL.end in added else in_text(" ".join(added))


def starting_with(start: str, known: Marks | None) -> Marks:
    """Returns the marks for a start that the user has named."""
    if known and known.start == start:
        return known
    if marks := opened_by(start) or (
        re.fullmatch(r"<[\w:-]+>|\[[\w:-]+\]", start) and Marks(start, _ends_of(start)[0])
    ):
        return marks
    raise Unsuited(f"nothing says what ends the reasoning that {start} begins.", "Name that with --think-end.")


def ending_with(end: str, known: Iterable[Marks | None]) -> Marks:
    """Returns the marks for an end that the user has named."""
    if "/" in end:
        return Marks(end.replace("/", ""), end)
    return next((marks for marks in (*known, *_ODD) if marks and marks.end == end), Marks("", end))


def spelt_out(mark: str | None, tokenizer: Any) -> str | None:
    """Returns the mark's text, also if it is given as `token:151668`."""
    if not mark or not re.fullmatch(rf"{TOKEN}\d{{1,9}}", mark):
        return mark
    number = int(mark.removeprefix(TOKEN))
    if not hasattr(tokenizer, "get_added_vocab") or number >= len(tokenizer):
        raise Unsuited(f"its tokenizer does not show a token {number}.", "Give the text that ends the reasoning.")
    text = str(tokenizer.decode([number]))
    # gpt-oss's token also begins its reasoning, and lm-eval goes by the last one.
    return HARMONY.end if text == "<|message|>" else text
