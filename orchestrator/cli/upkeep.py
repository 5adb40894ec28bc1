"""`evalsweep doctor` and `gc`."""

import contextlib
import sys
from typing import Annotated

import typer
from typer import Option

from evalsweep.orchestrator.cli import output, views
from evalsweep.orchestrator.cli.options import Format, FormatOption, StoreOption, split_commas
from evalsweep.orchestrator.store import store_folder
from evalsweep.orchestrator.text import labelled, listed, size
from evalsweep.tasks.errors import InputError


def doctor(
    rebuild: Annotated[
        bool, Option("--rebuild", help="Restore the results from their files, and check the store alone.")
    ] = False,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Check this Ray cluster.")] = None,
    form: FormatOption = Format.table,
    store: StoreOption = None,
) -> None:
    """Check the GPUs, vLLM, Ray, shared memory and the store."""
    from evalsweep.orchestrator.upkeep.doctor import Finding, check_machine, check_store
    from evalsweep.orchestrator.upkeep.rebuild import rebuild as restore

    folder = store_folder(store)
    if rebuild:
        rebuilt = restore(folder)
        if rebuilt.set_aside:
            print(labelled("notice", f"the damaged database is kept as {rebuilt.set_aside}."), file=sys.stderr)
        unreadable = f"; unreadable: {listed(rebuilt.unreadable, 3)}" if rebuilt.unreadable else ""
        detail = f"{rebuilt.restored:,} result(s) restored{unreadable}"
        findings = [Finding("rebuild", "failed" if unreadable else "ok", detail)]
    else:
        findings = list(check_machine(ray))
    findings += check_store(folder)
    output.print_rows(form, (finding._asdict() for finding in findings), views.findings)
    raise typer.Exit(1 if any(finding.state == "failed" for finding in findings) else 0)


def gc(
    model: Annotated[
        list[str] | None, Option("--model", "-m", metavar="NAME", help="Also delete this model's results. Globs work.")
    ] = None,
    checkpoint: Annotated[
        list[str] | None, Option("--checkpoint", "-c", metavar="X", help="Also delete this checkpoint's results.")
    ] = None,
    task: Annotated[
        list[str] | None, Option("--task", "-t", metavar="T[,T]", help="Also delete these tasks' results.")
    ] = None,
    superseded: Annotated[bool, Option("--superseded", help="Also delete results that newer ones replace.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Free it without asking.")] = False,
    form: FormatOption = Format.table,
    store: StoreOption = None,
) -> None:
    """Show, then free, what can be made again without a GPU. A result must match all given filters to be deleted."""
    from evalsweep.orchestrator.store import upkeep
    from evalsweep.orchestrator.store.database import Database
    from evalsweep.orchestrator.store.filter import Filter
    from evalsweep.orchestrator.upkeep.garbage import Garbage

    names_some = bool(model or checkpoint or split_commas(task))
    wanted = Filter(model or (), checkpoint or (), split_commas(task), superseded=True)
    with contextlib.closing(Database.existing(store_folder(store))) as database:
        named = upkeep.named(database, wanted, superseded_only=superseded) if superseded or names_some else []
        if names_some and not named and not superseded:
            raise InputError("no result matches.", "`evalsweep scores --all` lists them.")
        garbage = Garbage(database, named)
        rows = [{"kind": own.kind, "name": own.name, "bytes": own.bytes()} for own in garbage.pieces]
        if not output.print_rows(form, rows, views.garbage):
            return print("There is nothing to free.", file=sys.stderr)
        total = size(sum(own.bytes() for own in garbage.pieces))
        results = f", and delete {len(named):,} result(s) for good" if named else ""
        if not (yes or (sys.stdin.isatty() and typer.confirm(f"Free {total}{results}?", err=True))):
            return print(f"Nothing was removed. Add --yes to free {total}{results}.", file=sys.stderr)
        garbage.free()
    return print(f"Freed {total}.", file=sys.stderr)
