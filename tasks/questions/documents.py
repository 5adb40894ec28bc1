"""Turns the rows of a user's file into the documents of a task."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.questions import cells, conversations
from evalsweep.tasks.questions.answers import LETTERS, Question, right_choices
from evalsweep.tasks.questions.columns import Columns, find_columns
from evalsweep.tasks.questions.tables import Row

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
    file, notices = Path(path), list[str]()
    questions = of_rows(file, cells.some_rows(file, encoding, columns, notices.append), columns, answers)
    return dataclasses.replace(questions, notices=notices + questions.notices)


def of_rows(file: Path, rows: Sequence[Row], columns: Mapping[str, str], answers: str | None) -> Questions:
    notices: list[str] = []
    names = cells.names(rows)
    chats = [name for name in names if cells.turns_in(rows[0].cells.get(name))]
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
    further = cells.further(rows, [name for name in names if name and name not in (*layout.question, *layout.choices)])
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


def _is_bookkeeping(name: str, rows: Sequence[Row]) -> bool:
    if name and not name.lower().startswith("unnamed"):
        return bool(_BOOKKEEPING.fullmatch(name))
    return all(re.fullmatch(r"[\d.]*", str(row.cells.get(name) or "")) for row in rows)


def _conversation(where: str, row: Row, columns: Columns) -> dict[str, Any]:
    turns = conversations.turns(where, cells.turns_in(row.cells.get(columns.question[0])))
    asked, answers = conversations.split(where, turns, cells.answers(where, row, columns))
    if context := cells.joined(where, row, columns.context):
        asked[-1]["content"] = f"{context}\n\n{asked[-1]['content']}"
    asked = [turn | {"content": cells.well_formed(turn["content"])} for turn in asked]
    return {"turns": asked, "answer": cells.well_formed(answers[0]), "accepted": list(map(cells.well_formed, answers))}


def _question(where: str, row: Row, columns: Columns) -> Question:
    text = functools.partial(cells.text, where)
    question, answers = cells.joined(where, row, columns.question), cells.answers(where, row, columns)
    if not question or not answers:
        raise InputError(f"{where} has no {'answer' if question else 'question'}.", "Fill it in, or remove the row.")
    offered = [row.cells.get(name) for name in columns.choices]
    labels, listed = _listed(where, offered[0]) if len(offered) == 1 else ([], offered)
    choices = list(map(text, listed))
    while choices and not choices[-1]:
        choices.pop()
    if offered and (not 2 <= len(choices) <= len(LETTERS) or not all(choices)):
        fault = f"{len(choices)} choice(s)" if all(choices) else "an empty choice before its last"
        raise InputError(f"{where} has {fault}.", f"Give from 2 to {len(LETTERS)}.")
    if offered and len(answers) > 1:
        raise InputError(f"{where} has several right choices.", "Give one.")
    prompt = f"{cells.joined(where, row, columns.context)}\n\nQuestion: {question}".lstrip()
    return Question(where, prompt, answers, choices, list(map(text, labels)))


def _listed(where: str, cell: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    """Returns the labels, if any, and the choices in one cell."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        cell = cells.parsed(cell.strip())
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
