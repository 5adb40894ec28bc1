"""Defines `evalsweep doctor` and `gc`."""

import sys
from typing import Annotated

import typer
from typer import Option

from evalsweep.orchestrator.cli import output, views
from evalsweep.orchestrator.cli.options import Format, FormatOption, StoreOption, is_store_named, split_commas
from evalsweep.orchestrator.store import store_folder
from evalsweep.orchestrator.text import listed, size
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
    from evalsweep.orchestrator.upkeep.doctor import Diagnosis, check_machine, check_store
    from evalsweep.orchestrator.upkeep.rebuild import rebuild as restore

    folder = store_folder(store)
    if rebuild:
        rebuilt = restore(folder)
        if rebuilt.set_aside:
            output.print_notice(f"the damaged database is kept as {rebuilt.set_aside}.")
        unreadable = f"; unreadable: {listed(rebuilt.unreadable, 3)}" if rebuilt.unreadable else ""
        detail = f"{rebuilt.restored:,} result(s) restored{unreadable}"
        diagnoses = [Diagnosis("rebuild", "failed" if unreadable else "ok", detail)]
    else:
        diagnoses = list(check_machine(ray))
    diagnoses += check_store(folder)
    if is_store_named(store):
        output.report_missing_store(store)
    output.print_rows(form, (diagnosis._asdict() for diagnosis in diagnoses), views.checks)
    raise typer.Exit(1 if any(diagnosis.state == "failed" for diagnosis in diagnoses) else 0)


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
    from evalsweep.orchestrator.history.rows import open_store
    from evalsweep.orchestrator.store import upkeep
    from evalsweep.orchestrator.store.filter import Filter
    from evalsweep.orchestrator.upkeep.garbage import Garbage

    has_filter = bool(model or checkpoint or split_commas(task))
    wanted = Filter(model or (), checkpoint or (), split_commas(task), superseded=True)
    with open_store(store) as database:
        named = upkeep.named(database, wanted, superseded_only=superseded) if superseded or has_filter else []
        if has_filter and not named and not superseded:
            raise InputError("no result matches.", "`evalsweep scores --all` lists them.")
        garbage = Garbage(database, named)
        rows = [{"kind": item.kind, "name": item.name, "bytes": item.bytes()} for item in garbage.items]
        if not output.print_rows(form, rows, views.garbage):
            return output.print_line("There is nothing to free.")
        total = size(sum(item.bytes() for item in garbage.items))
        results = f", and delete {len(named):,} result(s) for good" if named else ""
        if not (yes or (sys.stdin.isatty() and typer.confirm(f"Free {total}{results}?", err=True))):
            return output.print_line(f"Nothing was removed. Add --yes to free {total}{results}.")
        garbage.free()
    return output.print_line(f"Freed {total}.")
