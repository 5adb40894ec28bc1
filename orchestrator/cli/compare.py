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
from evalsweep.orchestrator.text import labelled, listed, printable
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
    along: Annotated[
        str | None, Option(metavar="step|tokens|flops", help="Compare two models wherever both have a checkpoint.")
    ] = None,
    fail_on_regression: Annotated[
        bool, Option("--fail-on-regression", help="Exit with 3 if a task is significantly worse.")
    ] = False,
    margin: Annotated[float, Option(metavar="X", help="A loss that is no regression, in the metric's units.")] = 0,
    alpha: Alpha = 0.05,
    form: FormatOption = Format.table,
    store: StoreOption = None,
) -> None:
    """Test each task's difference between two checkpoints or two runs, over the same documents."""
    from evalsweep.orchestrator.cli import verdicts
    from evalsweep.orchestrator.history import axes
    from evalsweep.orchestrator.history.along import compare_runs
    from evalsweep.orchestrator.history.compare import compare as compare_checkpoints
    from evalsweep.orchestrator.history.rows import open_store

    if along is None:
        with open_store(store) as database:
            comparison = compare_checkpoints(database, a, b, against, wanted, alpha=alpha, margin=margin)
        output.print_rows(form, comparison.rows, lambda rows: verdicts.differences(rows, alpha))
        output.print_notices(comparison.notices)
        worse, undecided = [row["task"] for row in comparison.rows if row["regression"]], comparison.undecided
    else:
        axis = axes.named(along)
        with open_store(store) as database:
            of_runs = compare_runs(database, a, b, against, axis, wanted, alpha=alpha, margin=margin)
        if form == Format.table:
            print(printable(f"A is {a}, B is {b}"), end="\n\n")
        output.print_rows(form, of_runs.rows, lambda rows: verdicts.along(rows, axis, alpha))
        if form.is_for_people:
            print()
            output.print_table(form, verdicts.overall(of_runs.rows, alpha))
        output.print_notices(of_runs.notices)
        worse, undecided = [row["task"] for row in of_runs.rows if row["overall"]["regression"]], of_runs.undecided
    if fail_on_regression:
        _gate(list(dict.fromkeys(worse)), undecided)


def _gate(worse: list[str], undecided: list[str]) -> None:
    if worse:
        print(labelled("regression", f"{listed(worse)}."), file=sys.stderr)
        raise typer.Exit(3)
    if undecided:
        cause = f"{listed(undecided)} could not be tested."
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
    from evalsweep.orchestrator.cli import verdicts
    from evalsweep.orchestrator.history.best import rank
    from evalsweep.orchestrator.history.rows import open_store

    with open_store(store) as database:
        ranking = rank(database, wanted, alpha)
    rows = ranking.rows
    if form.is_for_people:
        worse = [row for row in rows if not row["tied"]]
        rows = [row for row in rows if row["tied"] or row in worse[:_WORSE_SHOWN]]
        tasks = ranking.rows[0]["tasks"]
        title = printable(f"Mean of {listed(tasks, 8)}" if len(tasks) > 1 else tasks[0])
        comment = "% " * (form == Format.latex)
        width = shutil.get_terminal_size().columns
        print(textwrap.fill(title, width, initial_indent=comment, subsequent_indent=comment), end="\n\n")
        if len(worse) > _WORSE_SHOWN:
            ranking.notices.append(f"{len(worse) - _WORSE_SHOWN:,} more are worse.")
    output.print_rows(form, rows, lambda rows: verdicts.ranking(rows, alpha))
    if form.is_for_people and any(row["tied"] and row["p_holm"] is not None for row in rows[1:]):
        output.print_line("What is not shown to be worse may still be, by as much as its interval allows.")
    output.print_notices(ranking.notices)
