"""Defines `evalsweep suite`, `rename` and `model`, which tell the store what its results are of."""

from typing import Annotated

from typer import Argument, Option

from evalsweep.orchestrator.cli import output
from evalsweep.orchestrator.cli.options import Format, FormatOption, IncludePathOption, StoreOption, split_commas
from evalsweep.orchestrator.cli.output import Row, Table
from evalsweep.orchestrator.store import store_folder
from evalsweep.orchestrator.text import listed
from evalsweep.tasks.errors import InputError


def suite(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="The suite to define or show, or an lm-eval group to average.")
    ] = None,
    task: Annotated[
        list[str] | None, Option("--task", "-t", metavar="T[,T]", help="Its tasks and groups. Globs work.")
    ] = None,
    weight: Annotated[list[str] | None, Option(metavar="T=X", help="A task's weight. Default: 1.")] = None,
    metric: Annotated[list[str] | None, Option(metavar="[T=]M", help="A task's metric. Default: its main one.")] = None,
    filter: Annotated[list[str] | None, Option(metavar="[T=]NAME", help="A task's filter of answers.")] = None,
    scale: Annotated[bool, Option("--scale", help="Count each task from 0 at chance to 1 at 100%.")] = False,
    chance: Annotated[
        list[str] | None, Option(metavar="T=X", help="What guessing scores. Default: by the task's choices.")
    ] = None,
    delete: Annotated[bool, Option("--delete", help="Forget the suite. Its tasks' results stay.")] = False,
    include_path: IncludePathOption = None,
    form: FormatOption = Format.table,
    store: StoreOption = None,
) -> None:
    """Name an average of tasks, which then works as a task in every query. With no name, list the suites."""
    from evalsweep.orchestrator.history import scores, suites
    from evalsweep.orchestrator.history.rows import open_store
    from evalsweep.orchestrator.store import suites as stored
    from evalsweep.orchestrator.store.filter import Filter

    words = {"weight": weight, "metric": metric, "filter": filter, "chance": chance}
    settings = {flag: split_commas(values) for flag, values in words.items()}
    tasks, folder = split_commas(task), store_folder(store)
    is_defining = bool(tasks or scale or any(settings.values()))
    if (is_defining or delete) and not name:
        raise InputError("the suite has no name.", "Give one first, as in `evalsweep suite core -t mmlu,arc_easy`.")
    with open_store(store) as database:
        known = stored.names(folder)
        if name and delete:
            database.check_writable()
            if name not in known:
                raise InputError(f"there is no suite {name}.", "`evalsweep suite` lists them.")
            stored.remove(folder, name)
            return output.print_line(f"The suite {name} is forgotten.")
        if name and (is_defining or name not in known):
            database.check_writable()
            before = stored.read(folder, name) if name in known and not tasks else None
            if before:
                raise InputError(f"{name} is defined as a whole.", "Give its tasks too, with -t.")
            try:
                new = suites.define(
                    database, name, tasks or [name], settings, include_path or (), output.print_notice, scaled=scale
                )
            except InputError as error:
                raise (
                    error if tasks else InputError(f"there is no suite or group {name}.", "Name its tasks with -t.")
                ) from None
            rows = scores.read(database, Filter(tasks=[name]), main=True, notice=output.print_notice, trial=new)
            stored.write(folder, new)
            output.print_line(f"{name} has a score for {len(rows):,} checkpoint(s). See `evalsweep scores -t {name}`.")
        shown = [stored.read(folder, one) for one in ([name] if name else known)]
    if not output.print_rows(form, [row for one in shown if one for row in suites.rows(one)], _members):
        output.print_line("There is no suite yet. Define one, as in `evalsweep suite core -t mmlu,arc_easy`.")
    return None


def _members(rows: list[Row]) -> Table:
    cells = [
        {"suite": row["suite"] + ", scaled from chance" * row["scaled"], "task": row["task"]}
        | {"weight": f"{row['weight']:g}", "metric": ", ".join(filter(None, [row["metric"] or "main", row["filter"]]))}
        | {"chance": "" if row["chance"] is None else f"{row['chance']:g}"}
        for row in rows
    ]
    return Table(cells, "suite", right=("weight", "chance"), wrapped=("task",))


def rename(
    old: Annotated[str, Argument(metavar="OLD", help="The model's name now.")],
    new: Annotated[str, Argument(metavar="NEW", help="Its new name.")],
    merge: Annotated[bool, Option("--merge", help="Join it to the model that already has the new name.")] = False,
    store: StoreOption = None,
) -> None:
    """Give a model another name. Later sweeps of the same folder use it too."""
    from evalsweep.orchestrator.history.rows import check_model, open_store
    from evalsweep.orchestrator.store import renames, runs
    from evalsweep.orchestrator.sweep.spec import checkpoint_entry

    checkpoint_entry(path=".", model=new)  # It refuses a faulty name.
    with open_store(store) as database:
        check_model(database, old)
        runs.refuse_if_any_lives(database)
        if old == new:
            return output.print_line(f"{old} has that name already.")
        ours = [new if name == old else name for name in renames.checkpoints_of(database, old)]
        theirs = renames.checkpoints_of(database, new)
        if both := sorted(set(ours) & set(theirs)):
            raise InputError(f"{new} is another model, and both have {listed(both, 3)}.", "Choose another name.")
        if theirs and not merge:
            raise InputError(
                f"{new} is another model.", "Choose another name, or add --merge to make one curve of both."
            )
        renames.rename(database, old, new)
    return output.print_line(f"{old} is now {new}, with its {len(ours):,} checkpoint(s).")


def model(
    name: Annotated[str, Argument(metavar="NAME", help="The model.")],
    tokens_per_step: Annotated[
        str, Option(metavar="N", help="The tokens in a step of its training, as 4194304 or 4M. 0 forgets them.")
    ],
    store: StoreOption = None,
) -> None:
    """Say how many tokens a model's steps have, so that its curves can be drawn and compared by tokens."""
    from evalsweep.orchestrator.history.rows import check_model, make_filter, open_store
    from evalsweep.orchestrator.store import training

    tokens = None if tokens_per_step == "0" else make_filter(tokens_per_step=tokens_per_step).tokens_per_step
    with open_store(store) as database:
        check_model(database, name)
        training.set_tokens_per_step(database, name, tokens)
    output.print_line(f"A step of {name} has {tokens:,} tokens." if tokens else f"{name} has no tokens per step now.")
