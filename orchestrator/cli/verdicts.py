"""Lays out the rows of `compare`, `changes` and `best`."""

import itertools
from collections.abc import Iterator

from evalsweep.orchestrator.cli.output import Row, Table
from evalsweep.orchestrator.history.series import metric_name
from evalsweep.orchestrator.text import amount, figure, listed, spread


def signed(value: float) -> str:
    return f"{'+' if value > 0 else ''}{figure(value)}"


def _interval(row: Row) -> str:
    return "" if row["low"] is None else f"{signed(row['low'])} to {signed(row['high'])}"


def _p_value(p: float | None) -> str:
    if p is None:
        return ""
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def _test(row: Row, alpha: float) -> dict[str, str]:
    return {
        "B - A": signed(row["difference"]),
        f"{100 - 100 * alpha:g}% interval": _interval(row),
        "p": _p_value(row["p_holm"]),
        "B is": row["verdict"],
    }


def _values(row: Row) -> dict[str, str]:
    return {"A": figure(row["value_a"]), "B": figure(row["value_b"])}


def _measure(row: Row) -> str:
    lower = "lower is better" if row["higher_is_better"] is False else ""
    return f"{row['task']}: {', '.join(filter(None, [metric_name(row), row['label'], lower]))}"


def differences(rows: list[Row], alpha: float) -> Table:
    cells = []
    for row in rows:
        flips = "" if row["fixed"] is None else f"{row['fixed']:,} fixed, {row['broke']:,} broke"
        reach = "" if row["detectable"] is None else f"could detect {figure(row['detectable'])}"
        details = [metric_name(row), row["label"], row["n"] and f"n {row['n']:,}", flips, reach, *row["notes"]]
        names = {"checkpoints": f"A is {row['a']}, B is {row['b']}", "task": row["task"]}
        cells.append(names | _values(row) | _test(row, alpha) | {"details": "; ".join(filter(None, details))})
    order = list(dict.fromkeys(cell["checkpoints"] for cell in cells))
    cells.sort(key=lambda cell: order.index(cell["checkpoints"]))
    return Table(cells, "checkpoints", right=list(cells[0])[2:7], wrapped=["task"], below="details")


def along(rows: list[Row], axis: str, alpha: float) -> Table:
    cells = [
        {"task": _measure(row), axis: str(row[axis]) if axis == "step" else amount(row[axis])}
        | _values(row)
        | _test(row, alpha)
        | {"notes": "; ".join(row["notes"])}
        for row in rows
    ]
    return Table(cells, "task", right=list(cells[0])[1:7], below="notes")


def overall(rows: list[Row], alpha: float) -> Table:
    def cells() -> Iterator[dict[str, str]]:
        for _, group in itertools.groupby(rows, key=lambda row: id(row["overall"])):
            first, *_ = points = list(group)
            crossing = "B is better at some points, and worse at others" * (first["overall"]["verdict"] == "mixed")
            yield (
                {"over all points": _measure(first), "points": str(len(points))}
                | _test(first["overall"], alpha)
                | {"notes": crossing}
            )

    listing = list(cells())
    return Table(listing, right=list(listing[0])[1:5], wrapped=["over all points"], below="notes")


def ranking(rows: list[Row], alpha: float) -> Table:
    def verdict(row: Row) -> str:
        if row["rank"] == 1:
            return "best"
        # The interval is not corrected for the number of checkpoints, as the test is.
        is_apart = row["low"] is not None and row["low"] * row["high"] > 0
        word = ("likely worse" if is_apart else "unclear") if row["tied"] else "worse"
        word = "untested" if row["p_holm"] is None else word
        return word if row["paired"] else f"{word}, unpaired"

    def score(row: Row) -> str:
        error = spread(row["value"], row["stderr"], row["value_low"], row["value_high"])
        return f"{figure(row['value'])} {error}".rstrip()

    interval = f"{100 - 100 * alpha:g}% interval"
    cells = [
        {
            "checkpoint": row["name"],
            "score": score(row),
            "to the best": signed(row["difference"]) if row["rank"] > 1 else "",
            interval: _interval(row),
            "verdict": verdict(row),
            "notes": listed(row["notes"], 2),
        }
        for row in rows
    ]
    return Table(
        cells,
        right=("score", "to the best", interval),
        wrapped=("checkpoint", "verdict"),
        below="notes",
        best=[(0, "score")],
    )
