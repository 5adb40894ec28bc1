"""Defines `evalsweep race` and `bisect`."""

import json
import shutil
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from evalsweep.orchestrator.cli import output, run
from evalsweep.orchestrator.cli.options import Format, StoreOption
from evalsweep.orchestrator.cli.output import Row, Table
from evalsweep.orchestrator.cli.sweep_flags import takes_sweep
from evalsweep.orchestrator.text import figure, printable

if TYPE_CHECKING:
    from evalsweep.orchestrator.search.run import Question
    from evalsweep.orchestrator.sweep.spec import Sweep

ErrorRate = Annotated[float, Option(metavar="P", help="The chance of a wrong verdict to accept.")]
Metric = Annotated[str | None, Option(metavar="M", help="The metric to decide by. Default: the main one.")]
AnswerFilter = Annotated[str | None, Option(metavar="NAME", help="The filter of answers. Default: the first.")]
OrderSeed = Annotated[int, Option(metavar="N", help="The seed of the order in which samples are taken.")]

_BROKEN_SHOWN, _EXCERPT = 5, 240


@takes_sweep
def race(
    sweep: "Sweep",
    margin: Annotated[float, Option(metavar="X", help="A lead that does not matter, in the metric's units.")] = 0.005,
    error_rate: ErrorRate = 0.05,
    metric: Metric = None,
    filter: AnswerFilter = None,
    order_seed: OrderSeed = 0,
    store: StoreOption = None,
    dry_run: run.DryRunOption = False,
    force: run.ForceOption = False,
    as_json: run.JsonOption = False,
) -> None:
    """Find the best checkpoint on a task, group or suite, and stop evaluating those that cannot be."""
    from evalsweep.orchestrator.search.run import Question

    question = Question("race", margin, error_rate, metric, filter, order_seed)
    _search(sweep, question, store, dry_run=dry_run, force=force, as_json=as_json)


@takes_sweep
def bisect(
    sweep: "Sweep",
    good: Annotated[int | None, Option(metavar="STEP", help="A step before the drop. Default: one is sought.")] = None,
    bad: Annotated[int | None, Option(metavar="STEP", help="A step after the drop. Default: the last.")] = None,
    margin: Annotated[float, Option(metavar="X", help="A drop that does not matter, in the metric's units.")] = 0.01,
    error_rate: ErrorRate = 0.05,
    metric: Metric = None,
    filter: AnswerFilter = None,
    order_seed: OrderSeed = 0,
    store: StoreOption = None,
    dry_run: run.DryRunOption = False,
    force: run.ForceOption = False,
    as_json: run.JsonOption = False,
) -> None:
    """Find the neighbouring checkpoints between which a score dropped, and the samples that broke."""
    from evalsweep.orchestrator.search.run import Question

    question = Question("bisect", margin, error_rate, metric, filter, order_seed, good, bad)
    _search(sweep, question, store, dry_run=dry_run, force=force, as_json=as_json)


def _search(
    sweep: "Sweep", question: "Question", store: Path | None, *, dry_run: bool, force: bool, as_json: bool
) -> None:
    from evalsweep.orchestrator.search.run import Search
    from evalsweep.orchestrator.store import store_folder

    with run.displayed() as display:
        search = Search(sweep, question, store_folder(store), display, force=force)
        outcome, signal = search.execute("dry-run" if dry_run else "run")
    if dry_run:
        output.print_notice(f"this is what a full sweep would compute, and so the most that {question.kind} can.")
        run.finish(outcome, signal, as_json=as_json)
    verdict = search.verdict
    if as_json:
        print(json.dumps(outcome.as_json() | verdict))
    elif verdict["sentence"]:
        output.print_table(Format.table, _standing(verdict))
        _print_broken(verdict)
        print(
            "", textwrap.fill(printable(verdict["sentence"]), shutil.get_terminal_size().columns), sep="\n", flush=True
        )
    run.summarise(outcome)
    if outcome.requests.total and verdict["sentence"]:
        output.print_line(f"That is {verdict['share']:.0%} of a full sweep's {outcome.requests.total:,} requests.")
    raise typer.Exit(run.exit_status(outcome, signal))


def _standing(verdict: Row) -> Table:
    from evalsweep.orchestrator.search.picture import bars

    rows = [row for row in verdict["checkpoints"] if row["n"] or row["dropped"]]
    cells = [
        {
            "checkpoint": row["name"],
            "samples": f"{row['n']:,}",
            "estimate": "" if row["value"] is None else figure(row["value"]),
            "95% interval": bar,
            "state": row["state"].replace("tried", ""),
        }
        for row, bar in zip(rows, bars(rows), strict=True)
    ]
    return Table(cells, right=("samples", "estimate"), wrapped=("checkpoint",))


def _print_broken(verdict: Row) -> None:
    from evalsweep.orchestrator.history import excerpts

    if not (shown := verdict.get("broken", [])[:_BROKEN_SHOWN]):
        return
    print(f"\n{verdict['broke']:,} of the samples that both were asked got worse. These lost the most:")
    cells = []
    for sample in shown:
        fields = {"prompt": sample["prompt"], "target": sample["target"]}
        fields |= zip(("before", "after"), sample["answers"], strict=True)
        title = f"{sample['task']}, doc {sample['doc_id']}"
        cells += [
            {"sample": title, "field": name, "text": excerpts.end(text, _EXCERPT)} for name, text in fields.items()
        ]
    output.print_table(Format.table, Table(cells, "sample", wrapped=("text",), titles=[]))
