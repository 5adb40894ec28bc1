"""Defines `evalsweep run` and `prepare`."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from signal import SIGINT
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from evalsweep.orchestrator.cli import output, views
from evalsweep.orchestrator.cli.options import Format, StoreOption
from evalsweep.orchestrator.cli.sweep_flags import takes_sweep
from evalsweep.orchestrator.text import duration, labelled, listed
from evalsweep.tasks.errors import InputError

if TYPE_CHECKING:
    from evalsweep.orchestrator.api import Mode
    from evalsweep.orchestrator.driver.display import Display
    from evalsweep.orchestrator.outcome import Outcome
    from evalsweep.orchestrator.sweep.spec import Sweep

JsonOption = Annotated[bool, Option("--json", help="Print the outcome as JSON.")]
DryRunOption = Annotated[bool, Option("--dry-run", help="Show what is stored, what is pending, and why.")]
ForceOption = Annotated[bool, Option("--force", help="Compute afresh, and supersede stored results.")]

_SHORTCUTS = {
    "prefix_sharing": "shared prefixes",
    "weight_swap": "a swap of weights",
    "chunked_prefill": "chunked prefill",
    "gpu": "the GPU",
}
_WAITS = {
    "starting": "for their processes to start",
    "preparing": "for tasks to be prepared",
    "hashing": "for checkpoints to be hashed",
    "requests": "for requests",
    "idle": "with no work left for them",
}


@takes_sweep
def run(
    sweep: "Sweep",
    store: StoreOption = None,
    dry_run: DryRunOption = False,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Evaluate checkpoints on tasks. Run it again to resume."""
    finish(*execute(sweep, store, "dry-run" if dry_run else "run", force=force), as_json=as_json)


@takes_sweep
def prepare(sweep: "Sweep", store: StoreOption = None, as_json: JsonOption = False) -> None:
    """Fetch, convert and shard what a sweep needs, so that `run` needs no network."""
    finish(*execute(sweep, store, "prepare", force=False), as_json=as_json)


def execute(sweep: "Sweep", store: Path | None, mode: "Mode", *, force: bool) -> tuple["Outcome", int | None]:
    """Runs the sweep with a display, and returns its outcome and the signal that interrupted it, if any."""
    from evalsweep.orchestrator.api import Run
    from evalsweep.orchestrator.store import store_folder

    with displayed() as display:
        return Run(sweep, store_folder(store), display, force=force).execute(mode)


@contextlib.contextmanager
def displayed() -> Iterator["Display"]:
    """Gives a run its display. An error that this has shown is not printed again."""
    from evalsweep.orchestrator.driver.display import Display

    with Display() as display:
        try:
            yield display
        except InputError as error:
            if any(str(error).startswith(shown) for shown in display.shown):
                raise typer.Exit(2) from None
            raise


def finish(outcome: "Outcome", signal: int | None, *, as_json: bool) -> None:
    """Prints the outcome, and exits with its status."""
    if as_json:
        print(json.dumps(outcome.as_json()))
    elif outcome.status == "dry-run":
        output.print_rows(Format.table, outcome.plan, views.plan)
    elif outcome.scores:
        output.print_rows(Format.table, outcome.scores, views.scores)
    summarise(outcome)
    raise typer.Exit(exit_status(outcome, signal))


def summarise(outcome: "Outcome") -> None:
    print(_summary(outcome), *_fallbacks(outcome), sep="\n", file=sys.stderr)


def exit_status(outcome: "Outcome", signal: int | None) -> int:
    if outcome.status == "interrupted":
        # A cancelled run ends as after Ctrl-C, which a batch script does not take for a reason to requeue it.
        return 128 + (signal or SIGINT)
    return 1 if outcome.problems else 0


def _fallbacks(outcome: "Outcome") -> list[str]:
    checkpoints: dict[tuple[str, str], list[str]] = {}
    for fallback in outcome.fallbacks:
        checkpoints.setdefault((fallback["shortcut"], fallback["reason"]), []).append(fallback["checkpoint"])
    return [
        labelled("fallback", f"{listed(labels, 3)} ran without {_SHORTCUTS[shortcut]}: {reason}.")
        for (shortcut, reason), labels in checkpoints.items()
    ]


def _summary(outcome: "Outcome") -> str:
    requests, tokens, seconds = outcome.requests, outcome.tokens, outcome.seconds
    problems = f" {len(outcome.problems)} problem(s) are listed above." if outcome.problems else ""
    if outcome.status == "dry-run":
        counts = f"dry run: {requests.pending:,} of {requests.total:,} requests are pending"
        if not requests.pending:
            return f"{counts}."
        hours = outcome.worker_hours
        cost = (
            "No earlier run of these models tells how long that takes"
            if hours is None
            else f"By earlier runs that is about {hours:.2g} worker-hours"
        )
        return f"{counts}, with about {tokens.pending:,} tokens. {cost}."
    if outcome.status == "prepared":
        ready = "The rest is ready" if outcome.problems else "`run` with the same sweep and store needs no network"
        return f"prepared: {requests.total:,} requests.{problems} {ready}."
    if outcome.status == "interrupted":
        saved = f"{requests.done:,} of {requests.total:,} requests are saved" if requests.total else "nothing is lost"
        return f"interrupted: {saved}. Run the same command to resume."
    counts = f"{requests.computed:,} requests computed, {requests.reused:,} reused"
    failed = f", {requests.failed:,} failed" if requests.failed else ""
    summary = f"{outcome.status}: {counts}{failed}, in {duration(seconds['total'])}.{problems}"
    if not requests.computed:
        return summary
    spent = ", ".join(f"{duration(seconds[part])} {part}" for part in ("loading", "computing", "waiting"))
    lines = [
        summary,
        f"workers: {spent}; {tokens.computed:,} tokens computed, {tokens.saved:,} saved by shared prefixes.",
    ]
    longest_first = sorted(outcome.waits.items(), key=lambda wait: -wait[1])
    if waits := [f"{duration(waited)} {_WAITS[cause]}" for cause, waited in longest_first if waited >= 1]:
        lines.append(f"they waited {', '.join(waits)}.")
    return "\n".join(lines)
