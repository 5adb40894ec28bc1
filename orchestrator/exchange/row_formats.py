"""Writes rows as JSON or CSV, as they arrive."""

import csv
import json
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

from evalsweep.orchestrator.text import printable


def write_json(stream: TextIO, rows: Iterable[Mapping[str, Any]]) -> None:
    stream.write("[")
    for number, row in enumerate(rows):
        stream.write(f"{',' if number else ''}\n {json.dumps(row)}")
    stream.write("\n]\n")


def write_csv(stream: TextIO, rows: Iterable[Mapping[str, Any]]) -> None:
    writer = csv.writer(stream)
    # A file or a pipe gets control characters as they are.
    cell = _printable_cell if stream.isatty() else _cell
    for number, row in enumerate(rows):
        if not number:
            writer.writerow(map(cell, row))
        writer.writerow(map(cell, row.values()))


def _printable_cell(value: Any) -> Any:
    return _cell(printable(value) if isinstance(value, str) else value)


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list):
        return json.dumps(value)
    # A spreadsheet would run these as formulas.
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
