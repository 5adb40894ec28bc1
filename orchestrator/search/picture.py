"""Draws a search as it runs: each checkpoint's interval, who is out, and how many requests that has saved."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from evalsweep.orchestrator.text import figure, printable

if TYPE_CHECKING:
    from rich.console import RenderableType

_MOST_ROWS, _WIDTH = 20, 24

Row = dict[str, Any]


class Picture:
    def __init__(self, verdict: Callable[[], Row]) -> None:
        self._verdict = verdict
        self._told: set[str] = set()

    def news(self) -> Iterator[str]:
        """Yields a line for a log about each checkpoint that has left since the last call."""
        for row in self._verdict()["checkpoints"]:
            if row["state"] in ("worse", "tied", "passed") and row["name"] not in self._told:
                self._told.add(row["name"])
                estimate = f"{figure(row['value'])} on {row['n']:,} samples"
                yield f"{printable(row['name'])}: out as {row['state']}, at {estimate}"

    def draw(self) -> "RenderableType":
        from rich.console import Group
        from rich.table import Column, Table
        from rich.text import Text

        verdict = self._verdict()
        rows = [row for row in verdict["checkpoints"] if row["n"] or verdict["kind"] == "race"]
        shown = sorted(rows, key=lambda row: (row["dropped"], -row["n"]))[:_MOST_ROWS]
        shown = [row for row in rows if row in shown]
        fixed = (Column(no_wrap=True, justify="right") for _ in range(2))
        table = Table.grid(Column(overflow="fold"), Column(no_wrap=True), *fixed, Column(no_wrap=True), padding=(0, 1))
        for row, bar in zip(shown, bars(shown), strict=True):
            value = "" if row["value"] is None else figure(row["value"])
            cells = Text(printable(row["name"])), bar, value, f"{row['n']:,}", row["state"]
            table.add_row(*cells, style="dim" if row["dropped"] else None)
        summary = f"{verdict['share']:.0%} of a full sweep's requests computed"
        if verdict["kind"] == "race":
            unasked = [1 - row["n"] / verdict["samples"] for row in rows if row["dropped"]]
            summary = f"{len(unasked)} of {len(rows)} out; {summary}, and {sum(unasked) / len(rows):.0%} saved"
        return Group(table, Text(summary, "dim"))


def bars(rows: Sequence[Row]) -> list[str]:
    """Draws each interval on one scale, as in `──●──`."""
    ends = [row[end] for row in rows for end in ("low", "high") if row[end] is not None]
    least, most = min(ends, default=0), max(ends, default=0)

    def bar(row: Row) -> str:
        if row["low"] is None:
            return " " * _WIDTH
        places = ((row[name] - least) / (most - least or 1) for name in ("low", "value", "high"))
        low, value, high = (round((_WIDTH - 1) * min(1, max(0, place))) for place in places)
        return f"{' ' * low}{'─' * (value - low)}●{'─' * (high - value)}".ljust(_WIDTH)

    return list(map(bar, rows))
