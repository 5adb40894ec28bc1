"""Writes GPQA's prompt, orders its choices, and finds the answer that a model states last."""

import hashlib
import re
from typing import Any

from evalsweep.tasks.repeats import NO_ANSWER

_INSTRUCTION = (
    "Exactly one of these is right. Work it out, and then end your reply with a line of the form "
    '"Answer: X", where X is the letter of your choice.'
)
_DRESS = (
    r"(?:[\s*_`$(\[{<>\"'\u2190-\u2bff\ufe0f\U0001f300-\U0001faff]|\\[(\[]|\\(?:boxed|text|textbf|mathrm|mathbf)\s*)*"
)
_UNDRESS = r"(?:[ *_`$)\]}>\"']|\\[)\]])*"
_LEAD = (
    r"(?i:\bfinal answer[ *_]*\n|\b(?:answer|(?:correct|right|best|final) (?:choice|option))[ *_]*"
    r"(?:[:=\uff1a]|(?:is|(?:(?P<would>would)|should|must|will) be)\b"
    r"(?: (?:therefore|thus|then|clearly|(?:most )?likely))?:?))"
)
_STATEMENT = re.compile(
    rf"(?:{_LEAD}|\\boxed){_DRESS}(?:(?i:option|choice|letter){_DRESS})?"
    rf"(?:(?P<letter>[A-D])(?!\w|['\u2019-]\w)|(?P<small>[a-d])(?={_UNDRESS}\.?(?:$|\n)|\)))"
    rf"|\b(?i:option|choice) {_DRESS}(?P<named>[A-D]){_UNDRESS}"
    r" is (?:the )?(?:correct|right)( answer)?[.*]"
)
_ASIDE = re.compile(r"\b(?:if|unless|otherwise|wrong|incorrect|tempting|common)\b[^.!?\n:]*$", re.IGNORECASE)
_ALONE = re.compile(rf"{_DRESS}([A-D])(?:{_UNDRESS}\.?\s*|\)[^\n]*\s*)")
_ANOTHER = re.compile(rf"{_UNDRESS}(?:,|/|&|,? ?(?:or|and)\b){_DRESS}[A-D](?!\w| (?:is|are|was|has|does)\b)")
_ARTICLE = re.compile(r" (?!(?:is|as|because|since|and|or|which|based|given)\b)[a-z]+ [a-z]")


def prepare(dataset: Any) -> Any:
    return dataset.map(_shuffled, remove_columns=dataset.column_names)


def _shuffled(row: dict[str, Any]) -> dict[str, Any]:
    """The order depends on the question alone, so it is the same in every subset, at every limit, and on every run."""
    question = row["Question"].strip()
    texts = [str(row[name]).strip() for name in ("Correct Answer", *(f"Incorrect Answer {n}" for n in (1, 2, 3)))]
    order = sorted(range(4), key=lambda place: hashlib.sha256(f"{place} {question}".encode()).digest())
    choices = [texts[place] for place in order]
    listed = "\n".join(f"({letter}) {text}" for letter, text in zip("ABCD", choices, strict=True))
    prompt = f"{question}\n\n{listed}\n\n{_INSTRUCTION}\n"
    return {"question": question, "choices": choices, "answer": "ABCD"[order.index(0)], "prompt": prompt}


def stated(text: str) -> str:
    """A letter that is merely mentioned is no answer, and neither are two letters."""
    matches = list(_STATEMENT.finditer(text))
    # After an answer, a model may go on to say what the answer would be in another case.
    firm = [match for match in matches if not _is_aside(match)]
    for match in reversed(firm or matches):
        if _ANOTHER.match(text, match.end()):
            return NO_ANSWER
        if match["letter"] != "A" or not _ARTICLE.match(text, match.end()):
            return (match["letter"] or match["small"] or match["named"]).upper()
    return alone[1] if (alone := _ALONE.fullmatch(text)) else NO_ANSWER


def _is_aside(match: re.Match[str]) -> bool:
    return bool(match["would"] or _ASIDE.search(match.string[max(0, match.start() - 60) : match.start()]))


def extract(responses: list[list[str]], _: object) -> list[str]:
    return [stated(texts[0]) for texts in responses]


def mark(doc: dict[str, Any], answers: list[str]) -> dict[str, float]:
    return {"acc": float(answers[0] == doc["answer"]), "no_answer": float(answers[0] == NO_ANSWER)}
