"""Defines `evalsweep tasks`."""

import fnmatch
from typing import Annotated

import typer

from evalsweep.orchestrator.cli import output, views
from evalsweep.orchestrator.cli.options import Format, FormatOption, IncludePathOption, StoreOption


def tasks(
    pattern: Annotated[
        str, typer.Argument(metavar="[PATTERN]", help="Part of a name, or a glob.", show_default=False)
    ] = "",
    include_path: IncludePathOption = None,
    check: Annotated[bool, typer.Option("--check", help="Say why any cannot be run. No data is loaded.")] = False,
    form: FormatOption = Format.table,
    store: StoreOption = None,
) -> None:
    """List the tasks, groups and tags that -t takes."""
    from evalsweep.tasks.catalog import Catalog

    catalog = Catalog(include_path or ())
    output.print_notices(map(str, catalog.faults))
    glob = pattern.lower() if set(pattern) & set("*?[") else f"*{pattern.lower()}*"
    rows = [
        {
            "name": name,
            "kind": entry.kind,
            "output_type": entry.detail[0] if entry.kind == "task" and entry.detail else None,
            "path": entry.path or None,
        }
        for name, entry in sorted(catalog.listed.items())
        if fnmatch.fnmatchcase(name.lower(), glob)
    ]
    if check:
        rows = [row | {"refused": catalog.why_refused(str(row["name"]))} for row in rows]
    if not output.print_rows(form, rows, views.tasks):
        output.print_line(f"No task's name matches '{pattern}'.")
