"""Turns a user's file of questions into the documents of a task. What could be read in two ways is refused."""

import ast
import contextlib
import json
import re
import string
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.questions.columns import Columns, find_columns, fit, key
from evalsweep.tasks.questions.tables import Row, read_rows

_LETTERS = string.ascii_uppercase


@dataclass(frozen=True, slots=True)
class Questions:
    docs: list[dict[str, Any]]
    has_choices: bool
    notices: list[str]


@dataclass(frozen=True, slots=True)
class _Question:
    where: str
    text: str
    answers: list[str]
    choices: list[str]
    labels: list[str]
    """What the file calls its choices."""


def read(path: str, columns: Mapping[str, str], answers: str | None, encoding: str | None) -> Questions:
    """`answers` is how the file gives the right choice, if the user has said."""
    file, notices = Path(path), list[str]()
    rows = read_rows(file, encoding, lambda names: fit(names, columns), notices.append)
    if not rows:
        raise InputError(f"{file} has no questions.", "It needs a header, and a row for each question.")
    names = list(dict.fromkeys(name for row in rows for name in row.cells))
    found = find_columns(file, names, columns)
    used = (found.question, found.answer, found.context, *found.choices)
    if others := [name for name in names if name not in used and not re.fullmatch("|.*id|index|unnamed.*", key(name))]:
        notices.append(f"{file.name} is asked without its column(s) {', '.join(others)[:200]}. See --column.")
    questions = [_question(f"{file}, {row.where},", row, found) for row in rows]
    if not found.choices:
        if others and "choices" not in columns and all(re.fullmatch("[A-E]", own.answers[0]) for own in questions):
            raise InputError(
                f"{file} has letters for answers, and no choices that are known by their names.",
                "Name them with --column choices=x,y,z, or use --column choices= if the questions hold them.",
            )
        docs: list[dict[str, Any]] = [
            {"prompt": f"{own.text}\nAnswer:", "answer": own.answers[0], "accepted": own.answers} for own in questions
        ]
        return Questions(docs, False, notices)
    docs = []
    for own, right in zip(questions, _right_choices(questions, answers), strict=True):
        listed = "".join(f"\n{letter}. {choice}" for letter, choice in zip(_LETTERS, own.choices, strict=False))
        letters = list(_LETTERS[: len(own.choices)])
        docs.append({"prompt": f"{own.text}{listed}\nAnswer:", "letters": letters, "right": right})
    return Questions(docs, True, notices)


def _question(where: str, row: Row, columns: Columns) -> _Question:
    def text(value: Any) -> str:
        if isinstance(value, dict | list | bytes):
            raise InputError(f"{where} has {str(value)[:60]} where text is expected.", "Name another column: --column")
        if value is None or value != value:
            return ""
        typed = json.dumps(value) if isinstance(value, bool) else str(value)
        return (
            unicodedata.normalize("NFC", typed.encode(errors="replace").decode())
            .replace("\r\n", "\n")
            .strip("\0")
            .strip()
        )

    question, given = text(row.cells.get(columns.question)), row.cells.get(columns.answer)
    given = given.get("text", given) if isinstance(given, dict) else given
    answers = [own for item in (given if isinstance(given, list) else [given]) if (own := text(item))]
    if len(answers) == 1 and not columns.choices and re.match(r"\[['\"]", answers[0]):
        # A list that was saved as text. It may also be the answer itself.
        several = _parsed(answers[0])
        answers = [*map(text, several), *answers] if isinstance(several, list) else answers
    if not question or not answers:
        raise InputError(f"{where} has no {'answer' if question else 'question'}.", "Fill it in, or remove the row.")
    cells = [row.cells.get(name) for name in columns.choices]
    labels, listed = _listed(where, cells[0]) if len(cells) == 1 else ([], cells)
    choices = list(map(text, listed))
    while choices and not choices[-1]:
        choices.pop()
    if cells and (not 2 <= len(choices) <= len(_LETTERS) or not all(choices)):
        fault = f"{len(choices)} choice(s)" if all(choices) else "an empty choice before its last"
        raise InputError(f"{where} has {fault}.", f"Give from 2 to {len(_LETTERS)}.")
    if cells and len(answers) > 1:
        raise InputError(f"{where} has several right choices.", "Give one.")
    context = text(row.cells.get(columns.context)) if columns.context else ""
    asked = f"{context}\n\nQuestion: {question}".lstrip()
    return _Question(where, asked, answers, choices, list(map(text, labels)))


def _listed(where: str, cell: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    """The labels, if any, and the choices in one cell."""
    if isinstance(cell, str):
        cell = _parsed(cell.strip()) if cell.lstrip().startswith(("[", "{")) else cell.split("|") if "|" in cell else 0
    if isinstance(cell, list) and cell and all(isinstance(own, dict) and "text" in own for own in cell):
        return [own["label"] for own in cell if "label" in own], [own["text"] for own in cell]
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):
        return cell.get("label") or [], cell["text"]
    if isinstance(cell, dict):
        labels = sorted((label for label in cell if cell[label] is not None), key=lambda own: (len(str(own)), str(own)))
        return labels, [cell[label] for label in labels]
    if not isinstance(cell, list):
        raise InputError(
            f"{where} has no list of choices.", 'Write them as ["one", "two"] or one|two, or in columns A, B.'
        )
    return [], cell


def _parsed(text: str) -> Any:
    """JSON, or a list as pandas writes it."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=str, parse_int=str)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if isinstance(tree := ast.parse(text, mode="eval").body, ast.List):
            values = [(ast.literal_eval(own), ast.get_source_segment(text, own)) for own in tree.elts]
            return [typed if isinstance(value, float) else value for value, typed in values]
        return ast.literal_eval(tree)
    return None


def _by_text(own: _Question) -> int | None:
    answer = own.answers[0]
    alike = [place for place, choice in enumerate(own.choices) if choice.casefold() == answer.casefold()]
    alike = [place for place in alike if own.choices[place] == answer] or alike
    return alike[0] if len(alike) == 1 else None


def _by_letter(own: _Question) -> int | None:
    labels, answer = list(map(key, own.labels or _LETTERS[: len(own.choices)])), own.answers[0]
    match = re.fullmatch(r"(?:(?:option|choice)[ _]?)?\(?(\w+)(?:[).:]\s*(.*))?", answer, re.IGNORECASE | re.DOTALL)
    if not match or key(match[1]) not in labels[: len(own.choices)]:
        return None
    place = labels.index(key(match[1]))
    return place if match[2] in (None, "", own.choices[place]) else None


def _by_number(first: int) -> Callable[[_Question], int | None]:
    def place(own: _Question) -> int | None:
        match = re.fullmatch(r"([0-9]{1,2})(\.0+)?", own.answers[0])
        return int(match[1]) - first if match and 0 <= int(match[1]) - first < len(own.choices) else None

    return place


_READINGS = {"text": _by_text, "letter": _by_letter, "from0": _by_number(0), "from1": _by_number(1)}


def _right_choices(questions: Sequence[_Question], told: str | None) -> list[int]:
    """By the one reading that suits every row."""
    readings = {name: list(map(own, questions)) for name, own in _READINGS.items() if told in (None, name)}
    whole = {name: places for name, places in readings.items() if None not in places}
    if not whole:
        name, places = min(readings.items(), key=lambda pair: pair[1].count(None))
        odd = questions[places.index(None)]
        like = {"text": "a choice's text", "letter": "a choice's letter"}.get(name, f"a number from {name[-1]}")
        raise InputError(
            f"{odd.where} has the answer '{odd.answers[0][:60]}', which is not one of its choices.",
            f"Give it in every row in one way, such as {like}.",
        )
    for own, *each in zip(questions, *whole.values(), strict=True):
        if len(set(each)) > 1:
            one, other, *_ = (f"'{own.choices[place][:40]}'" for place in dict.fromkeys(each))
            raise InputError(
                f"{own.where} has the answer '{own.answers[0]}', which is ambiguous: it could mean {one} or {other}.",
                f"Say how answers are given: {' or '.join(f'--answers {name}' for name in whole)}.",
            )
    return [place for place in next(iter(whole.values())) if place is not None]
