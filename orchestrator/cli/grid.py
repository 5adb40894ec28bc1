"""Prints checkpoints against tasks, in as many blocks as the terminal's width needs."""

import shutil
import textwrap
from collections.abc import Iterator, Sequence

from evalsweep.orchestrator.cli import output
from evalsweep.orchestrator.cli.options import Format
from evalsweep.orchestrator.cli.output import GAP, Row, Table
from evalsweep.orchestrator.history import axes, series
from evalsweep.orchestrator.text import amount, figure, printable, spread

_LEGEND = "* Has a note, such as of cut answers or unparsed tool calls. See --long."
_INTERVALS = "Brackets hold a 95% interval, where ± a standard error would mislead."
_WIDEST_LABEL = 34

Titles = list[list[str]]
"""It holds the parts of each row's or column's name."""


def print_grid(form: Format, rows: Sequence[Row], axis: str = "step") -> None:
    names = series.Names(rows)
    measures = series.by_measure(rows)
    subjects = [scores[0] for scores in series.by_subject(rows, names)]
    columns = [{series.subject(row): _cell(row) for row in scores} for scores in measures]
    cells = [[column.get(series.subject(row), "") for column in columns] for row in subjects]
    down = [[series.checkpoint_name(row), names.engine(row), _place(row, axis)] for row in subjects]
    across = [[row["task"], _category(row), _metric(row), names.options(row)] for row, *_ in measures]
    if form != Format.table:
        titles = ["checkpoint", *map(_joined, across)]
        lines = [dict(zip(titles, [_joined(name), *row], strict=True)) for name, row in zip(down, cells, strict=True)]
        places = {series.subject(row): place for place, row in enumerate(subjects)}
        best = [
            (places[series.subject(row)], title)
            for title, scores in zip(titles[1:], measures, strict=True)
            for row in _best_of(scores)
        ]
        output.print_table(form, Table(lines, right=titles[1:], best=best))
    else:
        blocks = list(_blocks(down, across, cells))
        if 1 < len(blocks) > len(down) / 8:  # With few checkpoints and many tasks, tasks as rows may need fewer blocks.
            blocks = min(blocks, list(_blocks(across, down, list(zip(*cells, strict=True)))), key=len)
        for place, block in enumerate(blocks):
            if place:
                print()
            output.print_table(form, block)
    legends = [_LEGEND] * any(map(series.caveats, rows)) + [_INTERVALS] * any(
        "[" in cell for row in cells for cell in row
    )
    lines_below = [line for text in legends for line in textwrap.wrap(text, shutil.get_terminal_size().columns)]
    if lines_below:
        print("", *(f"% {line}" if form == Format.latex else line for line in lines_below), sep="\n")


def _cell(row: Row) -> str:
    if row.get("diverged"):
        return "diverged"
    error = spread(row["value"], row["stderr"], row["low"], row["high"])
    return f"{'*' if series.caveats(row) else ''}{figure(row['value'])} {error}".rstrip()


def _best_of(scores: Sequence[Row]) -> list[Row]:
    merits = [None if row["value"] is None else series.sign(row) * row["value"] for row in scores]
    most = max((merit for merit in merits if merit is not None), default=None)
    return [row for row, merit in zip(scores, merits, strict=True) if merit is not None and merit == most]


def _place(row: Row, axis: str) -> str:
    if axis == "step" or row[axis] is None:
        return ""
    return f"{amount(row[axis])} {axes.NAMES[axis]}"


def _category(row: Row) -> str:
    return "" if "category" not in row else row["category"] or "(none)"


def _metric(row: Row) -> str:
    return f"{series.metric_name(row)}{' ↓' if series.sign(row) < 0 else ''}"


def _joined(parts: Sequence[str]) -> str:
    rest = ", ".join(filter(None, parts[1:]))
    return f"{parts[0]} ({rest})" if rest else parts[0]


def _blocks(down: Titles, across: Titles, cells: Sequence[Sequence[str]]) -> Iterator[Table]:
    labels = [printable(_joined(parts)) for parts in down]
    side = min(_WIDEST_LABEL, max(map(len, labels)))
    room = shutil.get_terminal_size().columns - side
    words = [max(len(word) for part in parts for word in printable(part).split() or [""]) for parts in across]
    widths = [max(min(word, 22), *(len(row[place]) for row in cells)) for place, word in enumerate(words)]
    start = 0
    while start < len(across):
        end = start + 1
        while end < len(across) and sum(widths[start : end + 1]) + GAP * (end + 1 - start) <= room:
            end += 1
        places = {str(place): place for place in range(start, end)}
        lines = [
            {"label": label} | {name: row[place] for name, place in places.items()}
            for label, row in zip(labels, cells, strict=True)
            if any(row[start:end])
        ]
        titles = [
            {"label": ""} | {name: printable(across[place][part]) for name, place in places.items()}
            for part in range(len(across[0]))
        ]
        fixed = {"label": side} | {name: widths[place] for name, place in places.items()}
        yield Table(lines, right=list(places), titles=[title for title in titles if any(title.values())], widths=fixed)
        start = end
