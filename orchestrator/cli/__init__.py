"""Defines the `evalsweep` command.

A command is a function: its parameters are its flags, and its docstring is its help. To add one, write it in a module
of this package (`tasks.py` is a short example), list it in `COMMANDS` below, and run `make docs`. Import what it needs
inside the function, since every module here is loaded for `--help`.
"""

import gc
import os
import sys
from typing import Any

import typer
from typer.core import TyperGroup

from evalsweep.orchestrator.cli import (
    compare,
    describe,
    exchange,
    live,
    lm_eval,
    query,
    rescore,
    run,
    search,
    single,
    tasks,
    trends,
    upkeep,
    verify,
)
from evalsweep.orchestrator.cli.options import Command
from evalsweep.orchestrator.cli.output import print_error
from evalsweep.tasks.errors import InputError
from evalsweep.workers.process.environment import collect_garbage_rarely

COMMANDS: dict[str, dict[str, Command]] = {
    "Evaluate checkpoints": {
        "run": run.run,
        "race": search.race,
        "bisect": search.bisect,
        "prepare": run.prepare,
        "tasks": tasks.tasks,
        "rescore": rescore.rescore,
        "lm-eval": lm_eval.lm_eval,
    },
    "Follow and stop runs": {"status": query.status, "logs": live.logs, "cancel": live.cancel},
    "Read the results": {
        "scores": query.scores,
        "samples": query.samples,
        "compare": compare.compare,
        "best": compare.best,
        "changes": trends.changes,
        "noise": trends.noise,
        "report": exchange.report,
        "sql": query.sql,
    },
    "Say what the results are of": {"suite": describe.suite, "rename": describe.rename, "model": describe.model},
    "Move results in and out": {"import": exchange.import_, "export": exchange.export},
    "Try a checkpoint on an engine": {"generate": single.generate, "speed": single.speed, "verify": verify.verify},
    "Look after the machine and the store": {"doctor": upkeep.doctor, "gc": upkeep.gc},
}
"""`--help` lists the commands under these headings, in this order."""


class _GroupedHelp(TyperGroup):
    """Lists the commands under their headings. Typer does that only through rich, whose import would slow `--help`."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        room = formatter.width - width - 6
        for heading, names in COMMANDS.items():
            rows = [(name.ljust(width), self.commands[name].get_short_help_str(room)) for name in names]
            with formatter.section(heading):
                formatter.write_dl(rows)


app = typer.Typer(
    cls=_GroupedHelp,
    help="Evaluate many checkpoints on many benchmarks, and never compute an answer twice.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for commands in COMMANDS.values():
    for name, command in commands.items():
        app.command(name, context_settings=lm_eval.SETTINGS if name == "lm-eval" else None)(command)


def _show_version(is_requested: bool) -> None:
    if is_requested:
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
        print_error(error)
        sys.exit(2)
    except BrokenPipeError:
        # The reader, such as `head`, has what it wants. Python would complain again on flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    finally:
        gc.freeze()  # Python would otherwise collect all that was imported, on its way out.
