"""Defines `evalsweep rescore`."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from evalsweep.orchestrator.cli import output, views
from evalsweep.orchestrator.cli.filter_flags import Checkpoints, Models
from evalsweep.orchestrator.cli.options import Format, FormatOption, IncludePathOption, StoreOption, split_commas
from evalsweep.orchestrator.store import new_log
from evalsweep.orchestrator.text import listed
from evalsweep.tasks.errors import InputError


def _is_dialogue(file: Path) -> bool:
    from evalsweep.orchestrator.store import sealed

    with contextlib.suppress(InputError):  # Rescoring will meet the same damage, and report it.
        return sealed.is_dialogue(file)
    return False


def rescore(
    model: Models = None,
    checkpoint: Checkpoints = None,
    task: Annotated[
        list[str] | None, Option("--task", "-t", metavar="T[,T]", help="Only these, named as for `run`.")
    ] = None,
    include_path: IncludePathOption = None,
    allow_code_execution: Annotated[
        bool, Option("--allow-code-execution", help="Run the programs that the model wrote.")
    ] = False,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run a metric's code from the hub.")] = False,
    score_timeout: Annotated[int, Option(min=1, metavar="SECONDS", help="How long a scorer may take.")] = 1800,
    form: FormatOption = Format.table,
    store: StoreOption = None,
) -> None:
    """Score stored responses again, after a task's filter or metric has changed. It needs no checkpoint."""
    from evalsweep.orchestrator.driver.display import Display
    from evalsweep.orchestrator.history import scores
    from evalsweep.orchestrator.history.rows import open_store
    from evalsweep.orchestrator.outcome import Problems
    from evalsweep.orchestrator.scoring.rescoring import Rescorer
    from evalsweep.orchestrator.store import records, runs, upkeep
    from evalsweep.orchestrator.store.filter import Filter
    from evalsweep.orchestrator.task_process import TaskProcess
    from evalsweep.tasks.catalog import HARNESS, Catalog, check_supported
    from evalsweep.tasks.definitions import leaves, with_members
    from evalsweep.workers import devices

    catalog = Catalog(include_path or ())
    problems = Problems()
    with contextlib.ExitStack() as resources:
        database = resources.enter_context(open_store(store))
        display = resources.enter_context(Display())
        stored = upkeep.named(database, Filter(model or (), checkpoint or ()), superseded_only=False)
        stored = [row for row in stored if not row.source and "speed" not in row.options]
        files = {(row.task, row.variant): row.file for row in stored if row.file}
        variants = {variant for (_, variant), file in files.items() if _is_dialogue(database.folder / file)}
        dialogues = {row.task for row in stored if row.variant in variants}
        if dialogues:
            display.notice(
                f"left out: {listed(sorted(dialogues))}. `evalsweep run` scores these again from their stored answers."
            )
        stored = [row for row in stored if row.variant not in variants]
        if task:
            definitions = [definition for name in split_commas(task) for definition in catalog.resolve(name)]
            for leaf in (leaf for definition in definitions for leaf in leaves(definition)):
                check_supported(leaf, allow_code_execution=allow_code_execution)
        else:
            definitions = []
            for name in sorted({row.task for row in stored}):
                for spelling in (name, HARNESS + name):
                    with contextlib.suppress(InputError):
                        definitions += catalog.resolve(spelling)
            if not allow_code_execution:
                definitions = [
                    definition
                    for definition in definitions
                    if not any(leaf.config.get("unsafe_code") for leaf in leaves(definition))
                ]
        named = [part for definition in definitions for part in with_members(definition)]
        names = {part.name for part in named}
        # A group may change the settings of its tasks, which may also have been run without it.
        for name in sorted((names - {one.name for one in definitions}) & {row.task for row in stored if row.file}):
            with contextlib.suppress(InputError):
                named += catalog.resolve(name) if name in catalog.entries else []
        if not task and (others := sorted({row.task for row in stored} - names)):
            display.notice(f"left out: {listed(others)}. They need -t FILE, --include-path or --allow-code-execution.")
        if not (stored := [row for row in stored if row.task in names]):
            raise InputError("no result matches.", "`evalsweep scores` lists them.")

        log = new_log(database.folder)
        process = resources.enter_context(contextlib.closing(TaskProcess(log, trust_remote_code=trust_remote_code)))
        spec = {"rescore": True, "tasks": [{"name": name} for name in sorted({row.task for row in stored})]}
        run = runs.start(database, spec, devices.versions(), devices.hardware(), forced=False)
        problems.release(display.problem)
        rescorer = Rescorer(database, process, run, score_timeout, problems)
        rescorer.rescore(stored, named, display.announce)
        records.pack(database.folder)
        runs.update(database, run, state="incomplete" if problems.messages else "rescored", problems=problems.messages)
        rows = scores.public(scores.of_results(database, [*rescorer.added, *rescorer.unchanged]))
    output.print_rows(form, rows, views.scores)
    output.print_line(f"{len(rescorer.added):,} result(s) rescored, {len(rescorer.unchanged):,} up to date.")
    raise typer.Exit(1 if problems.messages else 0)
