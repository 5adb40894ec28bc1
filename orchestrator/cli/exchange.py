"""Defines `evalsweep report`, `import` and `export`."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from evalsweep.orchestrator.cli import output
from evalsweep.orchestrator.cli.filter_flags import takes_curves, takes_filter
from evalsweep.orchestrator.cli.options import Format, FormatOption, StoreOption, TagOption, on_disk, split_commas
from evalsweep.orchestrator.cli.output import Row, Table
from evalsweep.orchestrator.cli.sweep_flags import StepPattern
from evalsweep.orchestrator.durable import size_of
from evalsweep.orchestrator.store import store_folder
from evalsweep.orchestrator.text import size
from evalsweep.tasks.errors import InputError
from evalsweep.workers.storage.addresses import shown

if TYPE_CHECKING:
    from evalsweep.orchestrator.store.filter import Filter


@takes_curves
def report(
    wanted: "Filter",
    target: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Where to write it.")] = Path("report.html"),
    compare: Annotated[
        tuple[str, str] | None,
        Option(metavar="A B", help="Two checkpoints whose flipped samples to show, or two runs to compare first."),
    ] = None,
    store: StoreOption = None,
) -> None:
    """Write one HTML file, which opens offline: curves, run against run, a table, flipped samples and more."""
    from evalsweep.orchestrator.history.rows import open_store
    from evalsweep.orchestrator.report import page

    with open_store(store) as database:
        output.print_notices(page.write(database, wanted, compare, target))
    output.print_line(f"wrote {shown(target)} ({size(size_of(target))})")


def import_(
    paths: Annotated[
        list[Path],
        Argument(
            metavar="PATH...",
            help="Result files of lm-eval or lighteval, folders of them, or stores.",
            callback=on_disk,
        ),
    ],
    model: Annotated[
        str | None, Option(metavar="NAME", help="The model of these results. Default: the one they name.")
    ] = None,
    step_pattern: StepPattern = None,
    tag: TagOption = None,
    form: FormatOption = Format.table,
    store: StoreOption = None,
) -> None:
    """Add other tools' results to the store, or merge another store into it."""
    from evalsweep.orchestrator.exchange.importing import Importer
    from evalsweep.orchestrator.sweep.spec import checkpoint_entry

    def view(rows: list[Row]) -> Table:
        cells = [{name: str(value) for name, value in row.items()} for row in rows]
        return Table(cells, "path", right=("added", "known"), wrapped=("checkpoint",))

    checkpoint_entry(path=".", step_pattern=step_pattern)  # It refuses a faulty pattern.
    reports = output.print_error, output.print_notice
    importer = Importer(store_folder(store), model, split_commas(tag), *reports, step_pattern)
    with contextlib.closing(importer):
        rows = importer.take(paths)
    output.print_rows(form, rows, view)
    added, known = (sum(row[name] for row in rows) for name in ("added", "known"))
    output.print_line(f"{added:,} result(s) added, {known:,} already known.")
    if importer.failures:
        raise typer.Exit(1 if rows else 2)


@takes_filter
def export(
    wanted: "Filter",
    target: Annotated[
        Path | None,
        Option("--output", "-o", metavar="PATH", help="A file, or for lm-eval and inspect a folder. Default: stdout."),
    ] = None,
    form: Annotated[
        str | None,
        Option("--format", metavar="NAME", help="csv, json, parquet, lm-eval or inspect. Default: by -o, or csv."),
    ] = None,
    samples: Annotated[bool, Option("--samples", help="Samples, not scores. For lm-eval, both.")] = False,
    to: Annotated[
        list[str] | None, Option(metavar="TRACKER", help="tensorboard:DIR, wandb:PROJECT or mlflow:URI. Repeatable.")
    ] = None,
    store: StoreOption = None,
) -> None:
    """Write results to a file, or send them to an experiment tracker."""
    from evalsweep.orchestrator.exchange import exporting
    from evalsweep.orchestrator.history.rows import open_store

    if to and (target or form or samples or wanted.superseded):
        raise InputError("--to sends the current scores.", "Leave out -o, --format, --samples and --all.")
    with open_store(store) as database:
        if not to:
            for path in exporting.to_files(database, wanted, target, form, output.print_notice, samples=samples):
                output.print_line(f"wrote {shown(path)}")
            return
        count, errors = exporting.to_trackers(database, wanted, to, output.print_notice)
    for error in errors:
        output.print_error(error)
    if errors:
        raise typer.Exit(1)
    output.print_line(f"sent {count:,} score(s).")
