"""Defines `evalsweep lm-eval`."""

import contextlib
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from evalsweep.orchestrator.cli import output, run
from evalsweep.orchestrator.cli.options import StoreOption
from evalsweep.orchestrator.store import store_folder
from evalsweep.tasks.errors import InputError
from evalsweep.workers.storage.addresses import parse, shown

SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": ["--help"]}
_SEEDS = ("random_seed", "numpy_seed", "torch_seed", "fewshot_seed")


def lm_eval(
    context: typer.Context,
    data_dir: Annotated[Path | None, Option(metavar="DIR", help="A local mirror of datasets.")] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Join this Ray cluster.")] = None,
    store: StoreOption = None,
) -> None:
    """Run an lm-eval command line as a sweep, and write lm-eval's files. Give its flags beside these."""
    from evalsweep.orchestrator.exchange import lm_eval_files
    from evalsweep.orchestrator.plan.selection import Selection
    from evalsweep.orchestrator.store import queries
    from evalsweep.orchestrator.store.database import Database
    from evalsweep.orchestrator.store.filter import Filter
    from evalsweep.orchestrator.sweep import lm_eval_line
    from evalsweep.tasks.definitions import with_members
    from evalsweep.tasks.redaction import redact

    flags = lm_eval_line.parse(context.args, output.print_notice)
    sweep = lm_eval_line.as_sweep(flags, output.print_notice, data_dir=data_dir, ray=ray)
    target = Path(flags["output_path"]) if "output_path" in flags else None
    if target and not parse(target):
        _check_writable(target.parent if target.suffix == ".json" else target)
    selection = Selection(sweep)
    outcome, signal = run.execute(sweep, store, "run", force=False)
    # A file with some tasks missing would pass for the whole.
    if target and outcome.status == "complete":
        names = ("model", "checkpoint", "fingerprint", "engine_key", "task_hash", "variant")
        keys = {tuple(row[name] for name in names) for row in outcome.scores}
        with contextlib.closing(Database(store_folder(store))) as database:
            stored = queries.scores(database, Filter([outcome.scores[0]["model"]]))
        rows = [row for row in stored if tuple(row[name] for name in names) in keys]
        config = {name: flags.get(name) for name in ("batch_size", "device", "limit", "gen_kwargs")}
        config |= {"model": sweep.engine, "model_args": redact(flags["model_args"])}
        config |= zip(_SEEDS, sweep.prompt_seeds or (), strict=True)
        tasks = selection.tasks(selection.entries[0].spec)
        entries = [lm_eval_files.TaskEntry.of(part) for _, definition in tasks for part in with_members(definition)]
        samples = store_folder(store) if flags.get("log_samples") else None
        output.print_line(f"wrote {shown(lm_eval_files.write(target, config, entries, rows, samples))}")
    run.finish(outcome, signal, as_json=False)


def _check_writable(folder: Path) -> None:
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error.strerror}.", "Name another --output_path.") from None
