"""Turns the rows of a user's file into scripts: the turns that a model is to answer, with what they are judged by.

    {"context": [{"role": "system", ...}], "turns": ["Name a prime.", "Double it."], "references": [[], ["4"]]}

A script may also have a `baseline` answer to each turn. One that measures a judge has a `better` and a `worse` answer.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.questions import cells, conversations
from evalsweep.tasks.questions.columns import Columns, find_columns, normalised
from evalsweep.tasks.questions.tables import Row, read_rows

_IDS = ("questionid", "id", "uid", "uuid", "promptid", "index", "idx")
_PAIR = re.compile(r"(?:output|response|answer|completion)([12ab])")
_LABELS = ("label", "winner", "preference", "preferred", "better")
# A file of a model's outputs often has the right answers beside them.
_WRITTEN = ("baseline", "response", "completion", "prediction", "generation", "output", "choices", "messages")
_RIGHT = ("reference", "references", "answers", "answer", "target", "gold", "solution")
_FIRST, _SECOND = ("1", "a", "modela"), ("2", "b", "modelb")


@dataclass(frozen=True, slots=True)
class Reading:
    """Says which file to read, and how."""

    path: str
    columns: Mapping[str, str]
    encoding: str | None = None
    baseline: str | None = None
    references: str | None = None
    """These two are files of answers to the same questions."""
    keeps_history: bool = False
    """If it is set, a conversation's earlier turns stay as the file has them, and the model answers only the last."""
    has_labels: bool = False


@dataclass(frozen=True, slots=True)
class Scripts:
    docs: list[dict[str, Any]]
    notices: list[str]
    further: dict[str, list[Any]]


def layout_of(file: Path, rows: Sequence[Row], chosen: Mapping[str, str]) -> Columns:
    names = cells.names(rows)
    lists = [name for name in names if cells.turns_in(rows[0].cells.get(name)) or _holds_turns(name, rows, chosen)]
    return find_columns(file, names, chosen, lists, needs_answer=False)


def _holds_turns(name: str, rows: Sequence[Row], chosen: Mapping[str, str]) -> bool:
    is_named = normalised(name) in ("turns", normalised(chosen.get("question", "")) or None)
    return is_named and isinstance(cells.list_in(rows[0].cells.get(name)), list)


def has_turns(file: Path, rows: Sequence[Row], chosen: Mapping[str, str]) -> bool:
    """Tells whether the questions are lists of the user's turns, as MT-Bench's are."""
    listed = [name for name in cells.names(rows) if _holds_turns(name, rows, chosen)]
    listed = [name for name in listed if not cells.turns_in(rows[0].cells[name])]
    return bool(listed) and layout_of(file, rows, chosen).question[0] in listed


def read(reading: Reading, rows: Sequence[Row] | None = None) -> Scripts:
    file, notices = Path(reading.path), list[str]()
    rows = rows or cells.some_rows(file, reading.encoding, reading.columns, notices.append)
    if reading.has_labels:
        return _labelled(file, rows, reading.columns)
    layout = layout_of(file, rows, reading.columns)
    docs = [_script(f"{file}, {row.where},", row, layout, keeps_history=reading.keeps_history) for row in rows]
    if reading.references:
        for doc, answers in zip(
            docs, _answers_in(Path(reading.references), _RIGHT + _WRITTEN, file, rows, docs), strict=True
        ):
            doc["references"] = [[answer] for answer in answers] if answers else doc["references"]
    if reading.baseline:
        pairs = zip(rows, docs, _answers_in(Path(reading.baseline), _WRITTEN + _RIGHT, file, rows, docs), strict=True)
        kept = [(row, doc | {"baseline": answers}) for row, doc, answers in pairs if answers]
        if len(kept) < len(rows):
            notices.append(
                f"{Path(reading.baseline).name} answers {len(kept):,} of the {len(rows):,} questions of {file.name}, "
                "and only those are asked."
            )
        rows, docs = [row for row, _ in kept], [doc for _, doc in kept]
    used = (*layout.question, layout.answer, layout.baseline)
    return Scripts(
        docs, notices, cells.further(rows, [name for name in cells.names(rows) if name and name not in used])
    )


def _script(where: str, row: Row, layout: Columns, *, keeps_history: bool) -> dict[str, Any]:
    cell = row.cells.get(layout.question[0])
    context: list[conversations.Turn] = []
    if messages := cells.turns_in(cell):
        context, turns, references = _of_messages(conversations.turns(where, messages), keeps_history=keeps_history)
    else:
        is_list = not layout.question[1:] and (isinstance(cell, list) or normalised(layout.question[0]) == "turns")
        listed = cells.list_in(cell) if is_list else None
        turns = [_turn(where, turn) for turn in listed] if listed is not None else []
        turns = turns if listed is not None else [cells.joined(where, row, layout.question)]
        references = [[] for _ in turns]
    if not turns or not all(turn.strip() for turn in turns):
        raise InputError(f"{where} has no question, or an empty turn.", "Fill it in, or remove the row.")
    if passage := cells.joined(where, row, layout.context):
        turns[0] = f"{passage}\n\n{turns[0]}"
    if layout.answer is not None:
        references = _references(where, row, layout, len(turns)) or references
    doc = {"context": context, "turns": turns, "references": references}
    if layout.baseline is not None:
        doc["baseline"] = _texts(where, row.cells.get(layout.baseline), len(turns))
    return doc


def _turn(where: str, turn: Any) -> str:
    """Arena-Hard gives each turn as {"content": ...}."""
    return cells.text(where, turn.get("content", turn) if isinstance(turn, dict) else turn)


def _of_messages(
    messages: Sequence[conversations.Turn], *, keeps_history: bool
) -> tuple[list[conversations.Turn], list[str], list[list[str]]]:
    """The assistant's turns that the model is to write itself become the references."""
    messages = [message | {"content": cells.well_formed(message["content"])} for message in messages]
    asking = [place for place, message in enumerate(messages) if message["role"] == "user"]
    asking = asking[-1:] if keeps_history else asking
    references = []
    for place in asking:
        following = [message for message in messages[place + 1 : place + 2] if message["role"] == "assistant"]
        references.append(
            [text for message in following if (text := conversations.after_reasoning(message["content"]))]
        )
    return messages[: asking[0]] if asking else [], [messages[place]["content"] for place in asking], references


def _references(where: str, row: Row, layout: Columns, turns: int) -> list[list[str]] | None:
    """A list that has an entry for each of several turns gives each its own. Any other answers are the last turn's."""
    listed = cells.list_in(row.cells.get(layout.answer or ""))
    if turns > 1 and listed is not None and len(listed) == turns and not cells.turns_in(listed):
        return [[text] if (text := cells.text(where, value)) else [] for value in listed]
    answers = cells.answers(where, row, layout)
    return [*([] for _ in range(turns - 1)), answers] if answers else None


def _texts(where: str, cell: Any, turns: int) -> list[str]:
    """Returns another model's answer to each turn."""
    if messages := cells.turns_in(cell):
        cell = [turn["content"] for turn in conversations.turns(where, messages) if turn["role"] == "assistant"][
            -turns:
        ]
    listed = cell if isinstance(cell, list) else cells.list_in(cell) if turns > 1 else None
    texts = [conversations.after_reasoning(_turn(where, value)) for value in listed or [cell]]
    if cell in (None, "") or len(texts) != turns:
        raise InputError(f"{where} does not have an answer for each of its {turns} turn(s).", "Give one for each.")
    return texts


def _answers_in(
    path: Path, holders: Sequence[str], questions: Path, rows: Sequence[Row], docs: Sequence[Any]
) -> list[list[str] | None]:
    """Returns each question's answers from another file, in which they are found by an id or by the question's text.

    They are in the first of the columns `holders` that it has.
    """
    others = read_rows(path, None, {}, lambda _: None)
    names = {normalised(name): name for name in cells.names(others)}
    shared = {normalised(name): name for name in cells.names(rows) if normalised(name) in names}
    own = [normalised(name) for name in layout_of(questions, rows, {"answer": ""}).question] if shared else []
    if not (link := next((name for name in (*_IDS, *own) if name in shared), None)):
        raise InputError(
            f"{path} has no column by which to tell the question of {questions.name} that a row answers.",
            "Give both files an `id` column.",
        )
    if not (holder := next((names[name] for name in holders if name in names), None)):
        raise InputError(f"{path} has no column of answers that is known by its name.", "Call it `answer`.")
    by_link: dict[str, Row] = {}
    for other in others:
        if by_link.setdefault(str(other.cells.get(names[link])), other) is not other:
            raise InputError(f"{path}, {other.where}, answers a question a second time.", "Keep one model's answers.")
    found: list[list[str] | None] = []
    for row, doc in zip(rows, docs, strict=True):
        match = by_link.get(str(row.cells.get(shared[link])))
        cell = match.cells.get(holder) if match else None
        # FastChat saves an answer as {"choices": [{"turns": [...]}]}.
        cell = cell[0].get("turns", cell) if isinstance(cell, list) and cell and isinstance(cell[0], dict) else cell
        found.append(_texts(f"{path}, {match.where},", cell, len(doc["turns"])) if match else None)
    if not any(found):
        raise InputError(f"{path} answers none of the questions of {questions.name}.", f"Check its {names[link]}.")
    return found


def _labelled(file: Path, rows: Sequence[Row], chosen: Mapping[str, str]) -> Scripts:
    """Reads pairs of answers with a label for the better one, as LLMBar has them, or as `chosen` and `rejected`."""
    names = cells.names(rows)
    known = {normalised(name): name for name in names}
    pair = sorted((name for name in names if _PAIR.fullmatch(normalised(name))), key=normalised)
    pair = [known.get(normalised(name), name) for name in chosen["choices"].split(",")] if "choices" in chosen else pair
    label = next(
        (known[name] for name in (normalised(chosen.get("answer", "")), *_LABELS) if name and name in known), ""
    )
    if known.keys() >= {"chosen", "rejected"} and not pair:
        pair, label = [known["chosen"], known["rejected"]], ""
    elif len(pair) != 2 or not label or not set(pair) <= set(names):
        raise InputError(
            f"{file} has no pair of answers with a label that says which is better.",
            "Name them: --column choices=FIRST,SECOND --column answer=LABEL",
        )
    rest = [name for name in names if name not in (*pair, label)]
    asking = {role: name for role, name in chosen.items() if role in ("question", "context")}
    lists = [name for name in rest if cells.turns_in(rows[0].cells.get(name))]
    layout = find_columns(file, rest, asking | {"answer": "", "choices": ""}, lists, needs_answer=False)
    kept, docs = [], []
    for row in rows:
        where = f"{file}, {row.where},"
        mark = normalised(cells.text(where, row.cells.get(label)).removesuffix(".0")) if label else "1"
        if mark.startswith("tie"):
            continue
        if mark not in (*_FIRST, *_SECOND):
            raise InputError(
                f"{where} has the label '{mark[:20]}'.", "Write 1 or A for the first answer, 2 or B, or tie."
            )
        better, worse = (_texts(where, row.cells.get(name), 1)[0] for name in (pair if mark in _FIRST else pair[::-1]))
        kept.append(row)
        docs.append(_script(where, row, layout, keeps_history=True) | {"better": better, "worse": worse})
    if not docs:
        raise InputError(f"{file} has only ties.", "Give pairs of which one is better.")
    ties = [f"{len(rows) - len(kept):,} pair(s) of {file.name} are ties, and are left out."] * (len(kept) < len(rows))
    return Scripts(docs, ties, cells.further(kept, [name for name in rest if name and name not in layout.question]))
