"""Finds each question's right choice, whether the file gives it as text, as a letter or as a number."""

import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.questions.columns import normalised

LETTERS = string.ascii_uppercase


@dataclass(frozen=True, slots=True)
class Question:
    where: str
    text: str
    answers: list[str]
    choices: list[str]
    labels: list[str]
    """The file calls its choices by these."""


def _by_text(question: Question) -> int | None:
    answer = question.answers[0]
    alike = [place for place, choice in enumerate(question.choices) if choice.casefold() == answer.casefold()]
    alike = [place for place in alike if question.choices[place] == answer] or alike
    return alike[0] if len(alike) == 1 else None


def _by_letter(question: Question) -> int | None:
    labels = list(map(normalised, question.labels or LETTERS[: len(question.choices)]))
    answer = question.answers[0]
    match = re.fullmatch(r"(?:(?:option|choice)[ _]?)?\(?(\w+)(?:[).:]\s*(.*))?", answer, re.IGNORECASE | re.DOTALL)
    if not match or normalised(match[1]) not in labels[: len(question.choices)]:
        return None
    place = labels.index(normalised(match[1]))
    return place if match[2] in (None, "", question.choices[place]) else None


def _by_number(first: int) -> Callable[[Question], int | None]:
    def place(question: Question) -> int | None:
        match = re.fullmatch(r"([0-9]{1,2})(\.0+)?", question.answers[0])
        return int(match[1]) - first if match and 0 <= int(match[1]) - first < len(question.choices) else None

    return place


_READINGS = {"text": _by_text, "letter": _by_letter, "from0": _by_number(0), "from1": _by_number(1)}


def right_choices(questions: Sequence[Question], told: str | None) -> list[int]:
    """Returns the place of each right choice, by the one reading that suits every row, or by the one `told`."""
    readings = {name: list(map(read, questions)) for name, read in _READINGS.items() if told in (None, name)}
    whole = {name: places for name, places in readings.items() if None not in places}
    if not whole:
        name, places = min(readings.items(), key=lambda pair: pair[1].count(None))
        odd = questions[places.index(None)]
        like = {"text": "a choice's text", "letter": "a choice's letter"}.get(name, f"a number from {name[-1]}")
        raise InputError(
            f"{odd.where} has the answer '{odd.answers[0][:60]}', which is not one of its choices.",
            f"Give it in every row in one way, such as {like}.",
        )
    for question, *meanings in zip(questions, *whole.values(), strict=True):
        if len(set(meanings)) > 1:
            one, other, *_ = (f"'{question.choices[place][:40]}'" for place in dict.fromkeys(meanings))
            raise InputError(
                f"{question.where} has the answer '{question.answers[0]}', which is ambiguous: "
                f"it could mean {one} or {other}.",
                f"Say how answers are given: {' or '.join(f'--answers {name}' for name in whole)}.",
            )
    return [place for place in next(iter(whole.values())) if place is not None]
