"""The `evalsweep` command."""

import os
import sys

import typer

from evalsweep.orchestrator.cli import compare, exchange, lm_eval, query, rescore, run, single, tasks, upkeep, verify
from evalsweep.orchestrator.text import labelled
from evalsweep.tasks.errors import InputError
from evalsweep.workers.process.environment import collect_garbage_rarely

app = typer.Typer(
    help="Evaluate many checkpoints on many benchmarks, and never compute an answer twice.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (
    *(run.run, run.prepare, query.status, query.scores, query.samples, compare.compare, compare.best),
    *(exchange.report, query.sql, rescore.rescore, exchange.import_, exchange.export),
    *(single.generate, single.speed, tasks.tasks, lm_eval.lm_eval, verify.verify, upkeep.doctor, upkeep.gc),
):
    settings = lm_eval.SETTINGS if command is lm_eval.lm_eval else None
    app.command(command.__name__.strip("_").replace("_", "-"), context_settings=settings)(command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"evalsweep {version('evalsweep')}")
        raise typer.Exit


@app.callback()
def _options(
    _: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version and exit."
    ),
) -> None:
    pass


def main() -> None:
    collect_garbage_rarely()
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    try:
        app(prog_name="evalsweep")
    except InputError as error:
        print(labelled("error", str(error)), file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:
        # The reader, such as `head`, has what it wants. Python would complain again on flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
