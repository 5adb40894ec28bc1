"""Defines `evalsweep scores`, `samples`, `status` and `sql`."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from evalsweep.orchestrator.cli import output
from evalsweep.orchestrator.cli.filter_flags import takes_filter, takes_results
from evalsweep.orchestrator.cli.options import Format, FormatOption, StoreOption
from evalsweep.orchestrator.store import store_folder
from evalsweep.orchestrator.text import listed
from evalsweep.tasks.errors import InputError

if TYPE_CHECKING:
    from evalsweep.orchestrator.store.filter import Filter

_TABLE_ROWS = 20


@takes_filter
def scores(
    wanted: "Filter",
    long: Annotated[bool, Option("--long", "-l", help="A line for every metric of every task.")] = False,
    plot: Annotated[bool, Option("--plot", help="Draw each task's curve.")] = False,
    x: Annotated[str, Option("--x", metavar="step|tokens|flops", help="What to place the checkpoints by.")] = "step",
    by: Annotated[str | None, Option(metavar="COLUMN", help="Split each task by this field of its documents.")] = None,
    form: FormatOption = Format.table,
    store: StoreOption = None,
) -> None:
    """Show checkpoints against tasks, with standard errors. JSON and CSV hold every metric."""
    from evalsweep.orchestrator.cli import grid, views
    from evalsweep.orchestrator.history import axes, series
    from evalsweep.orchestrator.history import scores as reader
    from evalsweep.orchestrator.history.rows import missing_store, open_store, score_rows

    if plot and (long or wanted.superseded or form != Format.table):
        raise InputError("--plot draws the current results.", "Leave out --long, --all and --format.")
    axis, brief = axes.named(x), form.is_for_people and not (long or wanted.superseded)
    if missing_store(store):
        return _show(form, [], views.scores, "scores", store)
    notices: list[str] = []
    with open_store(store) as database:
        rows = score_rows(database, wanted, by, notices.append, main=brief)
        diverged = reader.diverged(database, wanted, rows)
    if rows and axis != "step":
        axes.check_known(rows, axis, listed(sorted({row["model"] for row in rows}), 3))
    rows = reader.in_order([*rows, *diverged]) if diverged and form.is_for_people else rows
    shown = series.top_measures(rows) if brief and not wanted.tasks else rows
    if not (brief and rows):
        _show(form, rows if form.is_for_people else reader.public(rows), views.scores, "scores", store)
    elif plot:
        from evalsweep.orchestrator.cli.plot import print_curves

        print_curves(shown, axis)
    else:
        grid.print_grid(form, shown, axis)
    if len(shown) < len(rows):
        output.print_line("Groups stand for their tasks, which -t or --long shows.")
    return output.print_notices(dict.fromkeys([*notices, *reader.divergence_notices(diverged)]))


@takes_results
def samples(
    wanted: "Filter",
    wrong: Annotated[bool, Option("--wrong", help="Only wrong answers. With --flipped, those that broke.")] = False,
    cut: Annotated[bool, Option("--cut", help="Only cut prompts, and answers that ran out of budget.")] = False,
    flipped: Annotated[bool, Option("--flipped", help="Only those that differ: -c BEFORE -c AFTER.")] = False,
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help=f"Show N rows. Default: {_TABLE_ROWS} in a table, otherwise all.")
    ] = None,
    form: FormatOption = Format.table,
    store: StoreOption = None,
) -> None:
    """Show each sample's prompt, answer, target and score."""
    from evalsweep.orchestrator.cli import sample_views
    from evalsweep.orchestrator.history import samples as reader
    from evalsweep.orchestrator.history.rows import read_if_present

    only = reader.SampleFilter(wrong, cut, flipped)
    rows = read_if_present(
        store_folder(store), lambda database: reader.rows(database, wanted, only, output.print_notice)
    )
    most = limit or (_TABLE_ROWS if form == Format.table else None)
    view = sample_views.cards if form == Format.table else sample_views.lines
    _show(form, itertools.islice(rows, most), view, "samples", store)
    if not limit and next(rows, None):
        output.print_line(f"These are the first {most} rows. Raise --limit, or use --format json.")


def status(
    last: Annotated[
        int | None, Option(min=1, metavar="N", help=f"Show N runs. Default: {_TABLE_ROWS} in a table, otherwise all.")
    ] = None,
    form: FormatOption = Format.table,
    store: StoreOption = None,
) -> None:
    """Show runs, newest first, with their progress and workers."""
    from evalsweep.orchestrator.cli import views
    from evalsweep.orchestrator.history.rows import run_rows

    most = last or (_TABLE_ROWS if form == Format.table else None)
    _show(form, run_rows(store_folder(store), most), views.runs, "runs", store)


def sql(
    statement: Annotated[str, Argument(metavar="SELECT", help="One statement, in SQLite's dialect.")],
    form: FormatOption = Format.table,
    store: StoreOption = None,
) -> None:
    """Run a read-only query over the views `scores`, `samples` and `runs`."""
    from evalsweep.orchestrator.cli import views
    from evalsweep.orchestrator.history.rows import open_store
    from evalsweep.orchestrator.history.sql import select
    from evalsweep.tasks.scores import plain

    with open_store(store) as database:
        names, rows = select(database, statement)
    _show(form, (dict(zip(names, plain(row), strict=True)) for row in rows), views.anything, "rows", store)


def _show(form: Format, rows: Iterable[dict[str, Any]], view: output.View, what: str, store: Path | None) -> None:
    if not output.print_rows(form, rows, view) and not output.report_missing_store(store):
        output.print_line(f"No such {what} in {store_folder(store)}.")
