"""Defines the flags that pick results, for the commands that read them."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from evalsweep.orchestrator.cli.options import TokensPerStep, split_commas, takes

if TYPE_CHECKING:
    from evalsweep.orchestrator.store.filter import Filter

Models = Annotated[list[str] | None, Option("--model", "-m", metavar="NAME", help="Only this model. Globs work.")]
Checkpoints = Annotated[
    list[str] | None, Option("--checkpoint", "-c", metavar="X", help="Only this checkpoint: MODEL@STEP, or its path.")
]


def _filter(
    model: Models = None,
    checkpoint: Checkpoints = None,
    steps: Annotated[str | None, Option(metavar="A:B", help="Only the steps from A to B.")] = None,
    task: Annotated[
        list[str] | None, Option("--task", "-t", metavar="T[,T]", help="Only these tasks. Globs work.")
    ] = None,
    metric: Annotated[list[str] | None, Option(metavar="M[,M]", help="These metrics, not the main one.")] = None,
    filter: Annotated[list[str] | None, Option(metavar="NAME", help="Only scores by this filter of answers.")] = None,
    engine: Annotated[list[str] | None, Option(metavar="NAME", help="Only this engine, or engine key.")] = None,
    variant: Annotated[list[str] | None, Option(metavar="KEY", help="Only variants whose key starts so.")] = None,
    tag: Annotated[list[str] | None, Option(metavar="NAME", help="Only results with this tag. Globs work.")] = None,
    since: Annotated[str | None, Option(metavar="DATE", help="Only results since 2026-01-31, or 7d ago.")] = None,
    until: Annotated[str | None, Option(metavar="DATE", help="Only results up to this day or time.")] = None,
    superseded: Annotated[bool, Option("--all", help="Include results that newer ones have superseded.")] = False,
    tokens_per_step: TokensPerStep = None,
) -> "Filter":
    from evalsweep.orchestrator.history.rows import make_filter

    lists = {"task": task, "metric": metric, "filter": filter, "engine": engine, "variant": variant, "tag": tag}
    return make_filter(
        model=model or (),
        checkpoint=checkpoint or (),
        steps=steps,
        since=since,
        until=until,
        superseded=superseded,
        tokens_per_step=tokens_per_step,
        **{name: split_commas(values) for name, values in lists.items()},
    )


takes_filter = takes(_filter)
takes_curves = takes(_filter, without=["superseded"])
takes_results = takes(_filter, without=["tokens_per_step"])
takes_current = takes(_filter, without=["superseded", "tokens_per_step"])
takes_measures = takes(_filter, without=["model", "checkpoint", "superseded"])
