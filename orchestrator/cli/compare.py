"""Defines `evalsweep compare` and `best`."""

import shutil
import sys
import textwrap
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from evalsweep.orchestrator.cli import output
from evalsweep.orchestrator.cli.filter_flags import takes_current, takes_measures
from evalsweep.orchestrator.cli.options import Format, FormatOption, StoreOption
from evalsweep.orchestrator.cli.output import Row, Table
from evalsweep.orchestrator.text import describe_options, figure, labelled, listed, printable
from evalsweep.tasks.errors import InputError

if TYPE_CHECKING:
    from evalsweep.orchestrator.store.filter import Filter

Alpha = Annotated[float, Option(metavar="P", help="The chance of a false finding to accept.")]

_WORSE_SHOWN = 3


@takes_measures
def compare(
    wanted: "Filter",
    a: Annotated[str, Argument(metavar="A", help="The baseline: MODEL@STEP or a path, then #ENGINE if need be.")],
    b: Annotated[str | None, Argument(metavar="[B]", help="The checkpoint to judge. With --against, A is.")] = None,
    against: Annotated[
        str | None, Option(metavar="previous|best", help="Take each task's baseline from the same model.")
    ] = None,
    fail_on_regression: Annotated[
        bool, Option("--fail-on-regression", help="Exit with 3 if a task is significantly worse.")
    ] = False,
    margin: Annotated[float, Option(metavar="X", help="A loss that is no regression, in the metric's units.")] = 0,
    alpha: Alpha = 0.05,
    form: FormatOption = Format.table,
    store: StoreOption = None,
) -> None:
    """Test each task's difference between two checkpoints, over the same documents."""
    from evalsweep.orchestrator.history.compare import compare as compare_checkpoints
    from evalsweep.orchestrator.history.rows import open_store

    with open_store(store) as database:
        comparison = compare_checkpoints(database, a, b, against, wanted, alpha=alpha, margin=margin)
    output.print_rows(form, comparison.rows, lambda rows: _differences(rows, alpha))
    output.print_notices(comparison.notices)
    if fail_on_regression and (worse := [row["task"] for row in comparison.rows if row["regression"]]):
        print(labelled("regression", f"{listed(worse)}."), file=sys.stderr)
        raise typer.Exit(3)
    if fail_on_regression and comparison.undecided:
        cause = f"{listed(comparison.undecided)} could not be tested."
        output.print_error(InputError(cause, "Run it alike on both, or name others with -t."))
        raise typer.Exit(1)


@takes_current
def best(
    wanted: "Filter",
    alpha: Alpha = 0.05,
    form: FormatOption = Format.table,
    store: StoreOption = None,
) -> None:
    """Find the best checkpoint on a task or a mean of tasks, with those that cannot be told from it."""
    from evalsweep.orchestrator.history.best import rank
    from evalsweep.orchestrator.history.rows import open_store

    with open_store(store) as database:
        ranking = rank(database, wanted, alpha)
    rows = ranking.rows
    if form in (Format.table, Format.md):
        worse = [row for row in rows if not row["tied"]]
        rows = [row for row in rows if row["tied"] or row in worse[:_WORSE_SHOWN]]
        tasks = ranking.rows[0]["tasks"]
        title = printable(f"Mean of {listed(tasks, 8)}" if len(tasks) > 1 else tasks[0])
        print(textwrap.fill(title, shutil.get_terminal_size().columns), end="\n\n")
        if len(worse) > _WORSE_SHOWN:
            ranking.notices.append(f"{len(worse) - _WORSE_SHOWN:,} more are worse.")
    output.print_rows(form, rows, _ranking)
    output.print_notices(ranking.notices)


def _signed(value: float) -> str:
    return f"{'+' if value > 0 else ''}{figure(value)}"


def _interval(row: Row) -> str:
    return "" if row["low"] is None else f"{_signed(row['low'])} to {_signed(row['high'])}"


def _p_value(p: float | None) -> str:
    if p is None:
        return ""
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def _differences(rows: list[Row], alpha: float) -> Table:
    from evalsweep.orchestrator.history.series import metric_name

    cells = []
    for row in rows:
        options = describe_options(row["options"])
        flips = "" if row["fixed"] is None else f"{row['fixed']:,} fixed, {row['broke']:,} broke"
        reach = "" if row["detectable"] is None else f"could detect {figure(row['detectable'])}"
        details = [metric_name(row), options, row["n"] and f"n {row['n']:,}", flips, reach, *row["notes"]]
        cells.append(
            {
                "checkpoints": f"A is {row['a']}, B is {row['b']}",
                "task": row["task"],
                "A": figure(row["value_a"]),
                "B": figure(row["value_b"]),
                "B - A": _signed(row["difference"]),
                f"{100 - 100 * alpha:g}% interval": _interval(row),
                "p": _p_value(row["p_holm"]),
                "B is": row["verdict"],
                "details": "; ".join(filter(None, details)),
            }
        )
    cells.sort(key=lambda cell: cell["checkpoints"])
    return Table(cells, "checkpoints", right=list(cells[0])[2:7], wrapped=["task"], below="details")


def _ranking(rows: list[Row]) -> Table:
    def verdict(row: Row) -> str:
        if row["rank"] == 1:
            return "best"
        tested = "tied" if row["tied"] else "worse"
        word = "untested" if row["p_holm"] is None else tested
        return word if row["paired"] else f"{word}, unpaired"

    cells = [
        {
            "checkpoint": row["name"],
            "score": figure(row["value"]) + ("" if row["stderr"] is None else f" ±{figure(row['stderr'])}"),
            "to the best": _signed(row["difference"]) if row["rank"] > 1 else "",
            "p": _p_value(row["p_holm"]),
            "verdict": verdict(row),
            "notes": listed(row["notes"], 2),
        }
        for row in rows
    ]
    return Table(cells, right=("score", "to the best", "p"), wrapped=("checkpoint", "notes"))
