"""Defines the options that several commands share."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from evalsweep.workers.storage import addresses


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"
    md = "md"
    latex = "latex"

    @property
    def is_for_people(self) -> bool:
        return self not in (Format.json, Format.csv)


def on_disk(parameter: typer.CallbackParam, value: Any) -> Any:
    """As the callback of an option or argument that takes paths, it refuses an address in a bucket."""
    for path in value if isinstance(value, list | tuple) else [value] if value else []:
        flag = parameter.opts[0]
        addresses.refuse(path, flag if flag.startswith("-") else "what is to be read", "Copy it here first.")
    return value


StoreOption = Annotated[
    Path | None,
    typer.Option("--store", metavar="DIR", help="Where results are kept. Default: $EVALSWEEP_STORE, or ./.evalsweep."),
]
FormatOption = Annotated[Format, typer.Option("--format", help="How to print the rows.")]
IncludePathOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--include-path", metavar="DIR", help="A folder of your own task definitions. Repeatable.", callback=on_disk
    ),
]
TagOption = Annotated[
    list[str] | None, typer.Option("--tag", metavar="NAME", help="A label to find the results by. Repeatable.")
]
TokensPerStep = Annotated[
    str | None, typer.Option(metavar="N", help="The tokens in a step of training, as 4194304 or 4M.")
]

Command = Callable[..., None]


def takes(build: Callable[..., Any], *, without: Iterable[str] = ()) -> Callable[[Command], Command]:
    """Replaces a command's first parameter with the flags of `build`, which makes it."""
    flags = {name: parameter for name, parameter in inspect.signature(build).parameters.items() if name not in without}

    def decorate(command: Command) -> Command:
        rest = list(inspect.signature(command).parameters.values())[1:]
        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*flags.values(), *rest)]

        @functools.wraps(command)
        def with_flags(**values: Any) -> None:
            command(build(**{name: values.pop(name) for name in flags}), **values)

        with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_flags

    return decorate


def is_store_named(store: Path | None) -> bool:
    """Tells whether the user chose the store, and so could have misspelt it."""
    return bool(store or os.environ.get("EVALSWEEP_STORE"))


def split_commas(values: Iterable[str] | None) -> list[str]:
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]
