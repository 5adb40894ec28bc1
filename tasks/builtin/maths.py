"""Writes the prompt of MATH-500 and AIME, and has math-verify judge the answer that a model states last."""

import functools
import re
from typing import Any

import datasets
from math_verify import parse, verify

from evalsweep.tasks.repeats import NO_ANSWER

_INSTRUCTION = r"Solve this problem, showing your work. End with the final answer alone inside \boxed{}."
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?=\{)")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BOLD = re.compile(r"\\(?:mathbf|textbf|boldsymbol)\{([\d.,\s-]+)\}")
_BETWEEN = re.compile(r"(?:[\s$,]|\\[,()]|\\q?quad|(?:\\text\{\s*)?(?:and|or)(?:\s*\})?|\w\s*=)*")
_LEAD = re.compile(r"\banswer[ *_]*(?::|is\b:?)[\s*_]*", re.IGNORECASE)
_FORMULA = re.compile(r"\$\$(.+?)\$\$|\$(.+?)\$|\\\[(.+?)\\\]|\\\((.+?)\\\)", re.DOTALL)
# It reaches to the end of the sentence, or to its first word.
_BARE = re.compile(r"(?![A-Za-z]{2})(\S.*?)(?:[.,]?(?: [A-Za-z]{2}|\n|$)|\. )")


def prepare(dataset: Any) -> Any:
    def prepared(row: dict[str, Any]) -> dict[str, str]:
        row = {name.lower(): str(value).strip() for name, value in row.items()}
        return {"problem": row["problem"], "answer": row["answer"], "prompt": f"{row['problem']}\n\n{_INSTRUCTION}\n"}

    return datasets.Dataset.from_list(list(map(prepared, dataset)))


def stated(text: str) -> str:
    """Returns the last box, or else what follows the last "answer is". A number that merely comes last is none."""
    parts: list[str] = []
    begun = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        if (end := _closing(text, box.end())) is None:
            break  # It was cut short, and an earlier box is one that the model went on from.
        # The solutions of an equation are often boxed one by one.
        if parts and not _BETWEEN.fullmatch(text, end + 1, begun):
            break
        if content := _BOLD.sub(r"\1", text[box.end() + 1 : end]).strip():
            parts, begun = [content, *parts], box.start()
    else:
        if not parts:
            return _unboxed(text)
    return rf"\boxed{{{', '.join(dict.fromkeys(parts))}}}" if parts else NO_ANSWER


def _closing(text: str, start: int) -> int | None:
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.start()
    return None


def _unboxed(text: str) -> str:
    *earlier, rest = _LEAD.split(text)
    if earlier and (match := _FORMULA.match(rest) or _BARE.match(rest)):
        content = next(filter(None, match.groups())).strip(" \n*")
        if _parsed(boxed := rf"\boxed{{{content}}}"):
            return boxed
    return NO_ANSWER


@functools.cache
def _parsed(answer: str) -> Any:
    return parse(answer)


def same(one: str, other: str) -> bool:
    return bool(verify(_parsed(one), _parsed(other)))


def extract(responses: list[list[str]], _: object) -> list[str]:
    return [stated(texts[0]) for texts in responses]


def mark(doc: dict[str, Any], answers: list[str]) -> dict[str, float]:
    right = answers[0] != NO_ANSWER and same(rf"\boxed{{{doc['answer']}}}", answers[0])
    return {"acc": float(right), "no_answer": float(answers[0] == NO_ANSWER)}
