"""Reads the cells of a user's file as text, lists or conversations."""

import ast
import contextlib
import json
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.questions import conversations
from evalsweep.tasks.questions.columns import Columns
from evalsweep.tasks.questions.tables import Row, read_rows
from evalsweep.tasks.scores import plain

_LONGEST_KEPT = 2000


def some_rows(file: Path, encoding: str | None, chosen: Mapping[str, str], notice: Callable[[str], None]) -> list[Row]:
    if not (rows := read_rows(file, encoding, chosen, notice)):
        raise InputError(f"{file} has no questions.", "It needs a header, and a row for each question.")
    return rows


def names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.cells))


def list_in(cell: Any) -> list[Any] | None:
    """Returns the list in a cell, also one that was saved as text, and None if it holds none."""
    cell = parsed(cell.strip()) if isinstance(cell, str) and cell.lstrip().startswith("[") else cell
    return cell if isinstance(cell, list) else None


def further(rows: Sequence[Row], names: Sequence[str]) -> dict[str, list[Any]]:
    """Leaves out the columns that hold whole texts or pictures, by which nobody splits a score."""
    columns = {name: [plain(row.cells.get(name)) for row in rows] for name in names}
    return {name: cells for name, cells in columns.items() if max(len(str(cell)) for cell in cells) <= _LONGEST_KEPT}


def turns_in(cell: Any) -> Any:
    """Returns the conversation in a cell, also one that was saved as text, and None if it holds none."""
    cell = parsed(cell.strip()) if isinstance(cell, str) and re.match(r"\s*\[\s*\{", cell) else cell
    return cell if conversations.is_conversation(cell) else None


def well_formed(value: str) -> str:
    return unicodedata.normalize("NFC", value.encode(errors="replace").decode()).replace("\r\n", "\n")


def text(where: str, value: Any) -> str:
    if isinstance(value, dict | list | bytes):
        raise InputError(f"{where} has {str(value)[:60]} where text is expected.", "Name another column: --column")
    if value is None or value != value:
        return ""
    return well_formed(json.dumps(value) if isinstance(value, bool) else str(value)).strip("\0").strip()


def joined(where: str, row: Row, names: Sequence[str]) -> str:
    return "\n\n".join(filter(None, (text(where, row.cells.get(name)) for name in names)))


def answers(where: str, row: Row, columns: Columns) -> list[str]:
    cell = row.cells.get(columns.answer) if columns.answer is not None else None
    if turns := turns_in(cell):
        cell = conversations.turns(where, turns)[-1]["content"]
    cell = cell.get("text", cell.get("ground_truth", cell)) if isinstance(cell, dict) else cell
    found = list(filter(None, (text(where, value) for value in (cell if isinstance(cell, list) else [cell]))))
    if len(found) == 1 and not columns.choices and re.match(r"\[['\"]", found[0]):
        # A list that was saved as text. It may also be the answer itself.
        several = parsed(found[0])
        found = [*(text(where, value) for value in several), *found] if isinstance(several, list) else found
    return found


def parsed(source: str) -> Any:
    """Parses JSON, or a list as pandas writes it."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(source, parse_float=str, parse_int=str)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if isinstance(tree := ast.parse(source, mode="eval").body, ast.List):
            values = [(ast.literal_eval(node), ast.get_source_segment(source, node)) for node in tree.elts]
            return [typed if isinstance(value, float) else value for value, typed in values]
        return ast.literal_eval(tree)
    return None
