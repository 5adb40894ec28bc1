"""Turns the rows of a user's file into the documents of a task."""

import ast
import contextlib
import functools
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.questions import conversations
from evalsweep.tasks.questions.answers import LETTERS, Question, right_choices
from evalsweep.tasks.questions.columns import Columns, find_columns
from evalsweep.tasks.questions.tables import Row, read_rows
from evalsweep.tasks.scores import plain

_LONGEST_KEPT = 2000
_BOOKKEEPING = re.compile(r"(?i:#|(.*[\W_])?(uu|[qu])?id|index|idx)|.*[a-z](Id|ID)")


@dataclass(frozen=True, slots=True)
class Questions:
    docs: list[dict[str, Any]]
    kind: Literal["chosen", "written", "conversation"]
    notices: list[str]
    further: dict[str, list[Any]]
    """It has the other columns, such as a category, which are no part of the documents and so of no key."""


def read(path: str, columns: Mapping[str, str], answers: str | None, encoding: str | None) -> Questions:
    """Reads a file of questions. `answers` is how it gives the right choice, if the user has said."""
    file = Path(path)
    notices: list[str] = []
    rows = read_rows(file, encoding, columns, notices.append)
    if not rows:
        raise InputError(f"{file} has no questions.", "It needs a header, and a row for each question.")
    names = list(dict.fromkeys(name for row in rows for name in row.cells))
    chats = [name for name in names if _turns_in(rows[0].cells.get(name))]
    layout = find_columns(file, names, columns, chats)
    is_chat = layout.question[0] in chats
    used = (*layout.question, layout.answer, *layout.context, *(() if is_chat else layout.choices))
    if others := [name for name in names if name not in used and not _is_bookkeeping(name, rows)]:
        notices.append(
            f"{file.name} is asked without its column(s) {', '.join(name or '(no name)' for name in others)[:200]}.\n"
            "To put one before the question, add --column context=NAME. `scores --by NAME` splits the score by one."
        )
    if answers and (is_chat or not layout.choices):
        notices.append(f"--answers has no effect on {file.name}, which has no choices.")
    further = _further(rows, [name for name in names if name and name not in (*layout.question, *layout.choices)])
    if is_chat:
        return Questions(
            [_conversation(f"{file}, {row.where},", row, layout) for row in rows], "conversation", notices, further
        )
    questions = [_question(f"{file}, {row.where},", row, layout) for row in rows]
    if not layout.choices:
        has_letters = all(re.fullmatch("[A-E]", question.answers[0]) for question in questions)
        if has_letters and others and "choices" not in columns:
            raise InputError(
                f"{file} has letters for answers, and no choices that are known by their names.",
                "Name them with --column choices=x,y,z, or use --column choices= if the questions hold them.",
            )
        docs: list[dict[str, Any]] = [
            {"prompt": f"{question.text}\nAnswer:", "answer": question.answers[0], "accepted": question.answers}
            for question in questions
        ]
        return Questions(docs, "written", notices, further)
    docs = []
    for question, right in zip(questions, right_choices(questions, answers), strict=True):
        listed = "".join(f"\n{letter}. {choice}" for letter, choice in zip(LETTERS, question.choices, strict=False))
        letters = list(LETTERS[: len(question.choices)])
        docs.append({"prompt": f"{question.text}{listed}\nAnswer:", "letters": letters, "right": right})
    return Questions(docs, "chosen", notices, further)


def _further(rows: Sequence[Row], names: Sequence[str]) -> dict[str, list[Any]]:
    """Leaves out the columns that hold whole texts or pictures, by which nobody splits a score."""
    columns = {name: [plain(row.cells.get(name)) for row in rows] for name in names}
    return {name: cells for name, cells in columns.items() if max(len(str(cell)) for cell in cells) <= _LONGEST_KEPT}


def _is_bookkeeping(name: str, rows: Sequence[Row]) -> bool:
    if name and not name.lower().startswith("unnamed"):
        return bool(_BOOKKEEPING.fullmatch(name))
    return all(re.fullmatch(r"[\d.]*", str(row.cells.get(name) or "")) for row in rows)


def _turns_in(cell: Any) -> Any:
    """Returns the conversation in a cell, also one that was saved as text, and None if it holds none."""
    cell = _parsed(cell.strip()) if isinstance(cell, str) and re.match(r"\s*\[\s*\{", cell) else cell
    return cell if conversations.is_conversation(cell) else None


def _conversation(where: str, row: Row, columns: Columns) -> dict[str, Any]:
    turns = conversations.turns(where, _turns_in(row.cells.get(columns.question[0])))
    asked, answers = conversations.split(where, turns, _answers(where, row, columns))
    if context := _joined(where, row, columns.context):
        asked[-1]["content"] = f"{context}\n\n{asked[-1]['content']}"
    asked = [turn | {"content": _well_formed(turn["content"])} for turn in asked]
    return {"turns": asked, "answer": _well_formed(answers[0]), "accepted": list(map(_well_formed, answers))}


def _well_formed(text: str) -> str:
    return unicodedata.normalize("NFC", text.encode(errors="replace").decode()).replace("\r\n", "\n")


def _text(where: str, value: Any) -> str:
    if isinstance(value, dict | list | bytes):
        raise InputError(f"{where} has {str(value)[:60]} where text is expected.", "Name another column: --column")
    if value is None or value != value:
        return ""
    return _well_formed(json.dumps(value) if isinstance(value, bool) else str(value)).strip("\0").strip()


def _joined(where: str, row: Row, names: Sequence[str]) -> str:
    return "\n\n".join(filter(None, (_text(where, row.cells.get(name)) for name in names)))


def _answers(where: str, row: Row, columns: Columns) -> list[str]:
    cell = row.cells.get(columns.answer) if columns.answer is not None else None
    if turns := _turns_in(cell):
        cell = conversations.turns(where, turns)[-1]["content"]
    cell = cell.get("text", cell.get("ground_truth", cell)) if isinstance(cell, dict) else cell
    answers = [text for value in (cell if isinstance(cell, list) else [cell]) if (text := _text(where, value))]
    if len(answers) == 1 and not columns.choices and re.match(r"\[['\"]", answers[0]):
        # A list that was saved as text. It may also be the answer itself.
        several = _parsed(answers[0])
        answers = [*(_text(where, value) for value in several), *answers] if isinstance(several, list) else answers
    return answers


def _question(where: str, row: Row, columns: Columns) -> Question:
    text = functools.partial(_text, where)
    question, answers = _joined(where, row, columns.question), _answers(where, row, columns)
    if not question or not answers:
        raise InputError(f"{where} has no {'answer' if question else 'question'}.", "Fill it in, or remove the row.")
    cells = [row.cells.get(name) for name in columns.choices]
    labels, listed = _listed(where, cells[0]) if len(cells) == 1 else ([], cells)
    choices = list(map(text, listed))
    while choices and not choices[-1]:
        choices.pop()
    if cells and (not 2 <= len(choices) <= len(LETTERS) or not all(choices)):
        fault = f"{len(choices)} choice(s)" if all(choices) else "an empty choice before its last"
        raise InputError(f"{where} has {fault}.", f"Give from 2 to {len(LETTERS)}.")
    if cells and len(answers) > 1:
        raise InputError(f"{where} has several right choices.", "Give one.")
    prompt = f"{_joined(where, row, columns.context)}\n\nQuestion: {question}".lstrip()
    return Question(where, prompt, answers, choices, list(map(text, labels)))


def _listed(where: str, cell: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    """Returns the labels, if any, and the choices in one cell."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        cell = _parsed(cell.strip())
    elif isinstance(cell, str) and "|" in cell:
        cell = cell.split("|")
    if isinstance(cell, list) and cell and all(isinstance(item, dict) and "text" in item for item in cell):
        return [item["label"] for item in cell if "label" in item], [item["text"] for item in cell]
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):
        return cell.get("label") or [], cell["text"]
    if isinstance(cell, dict):
        labels = sorted(
            (label for label in cell if cell[label] is not None), key=lambda label: (len(str(label)), str(label))
        )
        return labels, [cell[label] for label in labels]
    if not isinstance(cell, list):
        raise InputError(
            f"{where} has no list of choices.", 'Write them as ["one", "two"] or one|two, or in columns A, B.'
        )
    return [], cell


def _parsed(text: str) -> Any:
    """Parses JSON, or a list as pandas writes it."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=str, parse_int=str)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if isinstance(tree := ast.parse(text, mode="eval").body, ast.List):
            values = [(ast.literal_eval(node), ast.get_source_segment(text, node)) for node in tree.elts]
            return [typed if isinstance(value, float) else value for value, typed in values]
        return ast.literal_eval(tree)
    return None
