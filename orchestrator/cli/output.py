"""Prints rows as a table, JSON, CSV, Markdown or LaTeX. Whatever a model wrote stays text in each."""

import itertools
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.cli.options import Format
from evalsweep.orchestrator.exchange.row_formats import write_csv, write_json
from evalsweep.orchestrator.text import labelled, printable
from evalsweep.tasks.errors import InputError

Row = dict[str, Any]

GAP = 2
_NARROWEST = 10
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # At the start of a row, [ and * would be read as arguments of the line break before them.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "↓": r"$\downarrow$"}
)


@dataclass(frozen=True, slots=True)
class Table:
    """Holds rows as text for people to read, and says how to lay them out."""

    cells: list[dict[str, str]]
    heading: str | None = None
    """This column is shown as a heading above its rows, to save width."""
    right: Sequence[str] = ()
    """These columns are aligned to the right."""
    wrapped: Sequence[str] = ()
    """These columns give way in a narrow terminal."""
    titles: list[dict[str, str]] | None = None
    """These lines stand above the columns, in place of their names."""
    widths: dict[str, int] | None = None
    below: str | None = None
    """This column is shown under its row."""
    best: Collection[tuple[int, str]] = ()
    """LaTeX sets the first figure of these cells in bold. Each is named by its row and its column."""


View = Callable[[list[Row]], Table]


def print_rows(form: Format, rows: Iterable[Row], view: View) -> bool:
    """Prints the rows, and returns whether there were any. JSON and CSV hold every field, and are streamed."""
    rest = iter(rows)
    if (first := next(rest, None)) is None:
        if form == Format.json:
            print("[]")
        return False
    rows = itertools.chain([first], rest)
    if form == Format.json:
        write_json(sys.stdout, rows)
    elif form == Format.csv:
        write_csv(sys.stdout, rows)
    else:
        print_table(form, view(list(rows)))
    return True


def print_line(text: str) -> None:
    """Prints a line on stderr, where progress and summaries go."""
    print(printable(text), file=sys.stderr)


def print_table(form: Format, table: Table) -> None:
    cells = [{printable(name): printable(text) for name, text in row.items()} for row in table.cells]
    columns = [name for name in cells[0] if any(row[name] for row in cells)]
    print("\n".join({Format.md: _markdown, Format.latex: _latex}.get(form, _aligned)(table, cells, columns)))


def print_error(error: InputError) -> None:
    print(labelled("error", str(error)), file=sys.stderr)


def print_notice(text: str) -> None:
    print(labelled("notice", text), file=sys.stderr)


def print_notices(notices: Iterable[str]) -> None:
    for text in notices:
        print_notice(text)


def report_missing_store(store: Path | None) -> bool:
    """Says on stderr if --store leads to no store, for a command that goes on without one. Returns whether it did."""
    from evalsweep.orchestrator.history.rows import missing_store

    if error := missing_store(store):
        text = error.on_one_line()
        print_line(text[0].upper() + text[1:])
    return error is not None


def _markdown(table: Table, cells: list[dict[str, str]], columns: list[str]) -> Iterable[str]:
    def line(texts: Iterable[str]) -> str:
        return "| " + " | ".join(re.sub(r"([\\`*\[\]<>|&~]|\b_|_\b)", r"\\\1", text) for text in texts) + " |"

    yield line(columns)
    yield f"| {' | '.join('--:' if name in table.right else '---' for name in columns)} |"
    for row in cells:
        yield line(row[name] for name in columns)


def _latex(table: Table, cells: list[dict[str, str]], columns: list[str]) -> Iterable[str]:
    """Yields a `tabular` that needs no package."""
    best = {(place, printable(name)) for place, name in table.best}

    def cell(place: int, name: str) -> str:
        text = cells[place][name].translate(_LATEX)
        return re.sub(r"-?\d[\d.e+]*", r"\\textbf{\g<0>}", text, count=1) if (place, name) in best else text

    yield rf"\begin{{tabular}}{{{''.join('r' if name in table.right else 'l' for name in columns)}}}"
    yield from (r"\hline", " & ".join(name.translate(_LATEX) for name in columns) + r" \\", r"\hline")
    for place in range(len(cells)):
        yield " & ".join(cell(place, name) for name in columns) + r" \\"
    yield from (r"\hline", r"\end{tabular}")


def _aligned(table: Table, cells: list[dict[str, str]], columns: list[str]) -> Iterable[str]:
    """Yields a table's lines for the terminal. The library rich would take seconds over a large sweep's rows."""
    columns = [name for name in columns if name not in (table.heading, table.below)]
    indent = "  " if table.heading else ""
    titles = [{name: name for name in columns}] if table.titles is None else table.titles
    widths = table.widths or {name: max(len(row[name]) for row in (*titles, *cells)) for name in columns}
    if sys.stdout.isatty():
        flexible = [name for name in table.wrapped if name in widths]
        excess = len(indent) + sum(widths.values()) + GAP * (len(widths) - 1) - shutil.get_terminal_size().columns
        while excess > 0 and flexible and widths[widest := max(flexible, key=lambda name: widths[name])] > _NARROWEST:
            widths[widest] -= 1
            excess -= 1

    def lines(row: dict[str, str]) -> Iterable[str]:
        parts = [
            textwrap.wrap(row[name], width) if len(row[name]) > width else [row[name]] for name, width in widths.items()
        ]
        for texts in itertools.zip_longest(*parts, fillvalue=""):
            aligned = (
                text.rjust(width) if name in table.right else text.ljust(width)
                for text, (name, width) in zip(texts, widths.items(), strict=True)
            )
            yield (indent + (" " * GAP).join(aligned)).rstrip()

    yield from (_bold(line) for title in titles for line in lines(title))
    for heading, rows in itertools.groupby(cells, key=lambda row: row[table.heading] if table.heading else None):
        if heading:
            width = shutil.get_terminal_size().columns if sys.stdout.isatty() else len(heading)
            yield from map(_bold, textwrap.wrap(heading, width))
        for row in rows:
            yield from lines(row)
            if table.below and row[table.below]:
                deeper = indent + " " * GAP
                width = shutil.get_terminal_size().columns
                yield from textwrap.wrap(row[table.below], width, initial_indent=deeper, subsequent_indent=deeper)


def _bold(text: str) -> str:
    return f"\x1b[1m{text}\x1b[0m" if sys.stdout.isatty() else text
