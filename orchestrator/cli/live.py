"""Defines `evalsweep cancel` and `logs`, which reach a run through its store."""

import collections
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from evalsweep.orchestrator.cli import output
from evalsweep.orchestrator.cli.options import StoreOption
from evalsweep.orchestrator.text import listed
from evalsweep.tasks.errors import InputError

if TYPE_CHECKING:
    from evalsweep.orchestrator.store.database import Database

_POLL_SECONDS = 0.3
_LISTED = "`evalsweep status` lists the runs."


def cancel(
    number: Annotated[
        int | None, Argument(metavar="[RUN]", help="Its id in `evalsweep status`. Default: the one that is running.")
    ] = None,
    wait: Annotated[
        int, Option(min=0, metavar="SECONDS", help="How long to wait for it to stop. With 0, it is only asked to.")
    ] = 60,
    store: StoreOption = None,
) -> None:
    """Stop a run as Ctrl-C would, from any host that shares its store."""
    from evalsweep.orchestrator.history.rows import open_store
    from evalsweep.orchestrator.store import cancelling, runs

    with open_store(store) as database:
        run = _named(database, _only_living(database) if number is None else number)
        _check_listens(run)
        cancelling.request(database, run.id)
        if not wait:
            return output.print_line(f"run {run.id} has been asked to stop.")
        deadline = time.monotonic() + wait
        while (now := runs.find(database, run.id)) and now.state == "running" and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
    if now and now.state == "running":
        cause = f"run {run.id} has not stopped within {wait} s, and the request stands."
        output.print_error(InputError(cause, f"If it hangs, kill {_process(run)}. What it has saved is kept."))
        raise typer.Exit(1)
    resume = " Run the same command to resume." if now and now.state == "interrupted" else ""
    return output.print_line(_standing(run.id, now) + resume)


def logs(
    number: Annotated[
        int | None,
        Argument(metavar="[RUN]", help="Its id in `evalsweep status`. Default: the newest that runs, or the newest."),
    ] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on showing new lines until the run ends.")] = False,
    last: Annotated[
        int | None, Option("--lines", "-n", min=0, metavar="N", help="Begin with the last N lines.")
    ] = None,
    brief: Annotated[
        bool, Option("--brief", help="Show only progress, notices and errors, and not what engines and tasks print.")
    ] = False,
    store: StoreOption = None,
) -> None:
    """Show a run's progress, and what its engines and tasks have printed."""
    from evalsweep.orchestrator import run_log
    from evalsweep.orchestrator.history.rows import open_store
    from evalsweep.orchestrator.store import runs

    with open_store(store) as database:
        run = now = _named(database, _newest_with_log(database) if number is None else number)
        if not run.log:
            raise InputError(f"run {run.id} has no log: only sweeps, races and bisections here have.", _LISTED)
        log = run_log.RunLog(database.folder / "logs" / run.log)

        def new_lines(*, is_final: bool) -> Iterator[str]:
            return (line for line in log.new_lines(is_final=is_final) if not brief or run_log.is_own(line))

        follow = follow and run.state == "running"
        lines = new_lines(is_final=not follow)
        has_lines = _print(lines if last is None else iter(collections.deque(lines, last)))
        while follow:
            time.sleep(_POLL_SECONDS)
            now = runs.find(database, run.id)
            follow = bool(now and now.state == "running")
            has_lines |= _print(new_lines(is_final=not follow))
    output.print_line(_standing(run.id, now) + ("" if has_lines or last == 0 else " Its log has no lines."))


def _print(lines: Iterator[str]) -> bool:
    """Returns whether there were any."""
    count = 0
    for line in lines:
        print(line)
        count += 1
    sys.stdout.flush()
    return count > 0


def _named(database: "Database", number: int) -> Any:
    from evalsweep.orchestrator.store import runs

    if not (run := runs.find(database, number)):
        raise InputError(f"there is no run {number} in {database.folder}.", _LISTED)
    return run


def _only_living(database: "Database") -> int:
    from evalsweep.orchestrator.store import runs

    living = sorted(runs.living(database))
    if not living:
        raise InputError(f"no run is using the store {database.folder}.", _LISTED)
    if living[1:]:
        cause = f"runs {listed(list(map(str, living)), 8)} are using this store."
        raise InputError(cause, f"Name one, as in `evalsweep cancel {living[-1]}`. {_LISTED}")
    return living[0]


def _newest_with_log(database: "Database") -> int:
    from evalsweep.orchestrator.store import runs

    if not (logged := runs.with_logs(database)):
        raise InputError(f"no run in {database.folder} has a log.", "Start one with `evalsweep run`.")
    living = sorted(runs.living(database).intersection(logged))
    if living[1:]:
        output.print_notice(f"runs {listed(list(map(str, living)), 8)} are running. This is the log of the newest.")
    return max(living or logged)


def _check_listens(run: Any) -> None:
    if run.state == "killed":
        cause = f"run {run.id} is dead: {_process(run)} is gone or silent."
        raise InputError(cause, "There is nothing to stop. Run its command again to resume.")
    if run.state != "running":
        raise InputError(f"run {run.id} has already ended, as {run.state}.", _LISTED)
    if not run.log:
        cause = f"run {run.id} takes no request to stop: it is no sweep, or one of an older evalsweep."
        raise InputError(cause, f"Interrupt {_process(run)}.")


def _process(run: Any) -> str:
    return f"process {run.pid} on {run.host}"


def _standing(number: int, run: Any) -> str:
    if run is None:
        return f"run {number} ended before it computed anything."
    state = f"{'was' if run.state in ('killed', 'interrupted') else 'is'} {run.state}"
    if run.state == "interrupted" and run.cancelled_by:
        state = f"was cancelled by {run.cancelled_by}"
    if not run.requests["total"]:
        return f"run {number} {state}."
    return f"run {number} {state}: {run.requests['done']:,} of {run.requests['total']:,} requests are done."
