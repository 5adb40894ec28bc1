"""Defines `evalsweep verify`."""

import contextlib
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from evalsweep.orchestrator.cli import output, views
from evalsweep.orchestrator.cli.options import Format, takes
from evalsweep.orchestrator.cli.single import named_checkpoints
from evalsweep.orchestrator.text import printable, size

if TYPE_CHECKING:
    from evalsweep.orchestrator.plan.selection import Candidate
    from evalsweep.orchestrator.single.verify.verification import VerificationReport


@takes(named_checkpoints, without=["model"])
def verify(
    candidates: list["Candidate"],
    as_json: Annotated[bool, Option("--json", help="Print the checks as JSON.")] = False,
) -> None:
    """Check an engine's numbers and shortcuts against plain transformers, on this machine. Nothing is stored."""
    from evalsweep.orchestrator.single.process import EngineProcess, temporary_store
    from evalsweep.orchestrator.single.verify.verification import Verification

    if candidates[1:]:
        output.print_notice(f"-c names {len(candidates)} checkpoints; verifying {candidates[-1].checkpoint.label}.")
    with (
        temporary_store() as (database, log),
        contextlib.closing(EngineProcess(candidates[-1], database, log, output.print_notice)) as process,
    ):
        report = Verification(process, output.print_line).run()
        if as_json:
            print(json.dumps(report.as_json()))
        else:
            rows = [
                {"check": check.name, "state": "ok" if check.ok else "failed", "detail": check.detail}
                for check in report.checks
            ]
            output.print_rows(Format.table, rows, views.checks)
            print("", *map(printable, _summary(report)), sep="\n")
        if not report.ok:
            output.print_line(f"The engine's output is kept in {log}.")
            raise typer.Exit(1)


def _summary(report: "VerificationReport") -> Iterator[str]:
    failed = sum(not check.ok for check in report.checks)
    subject = f"{report.checkpoint} on {report.engine} at {report.dtype}"
    yield f"FAILED: {subject}, in {failed} check(s)." if failed else f"verified: {subject}."
    fast, plain = report.tokens_per_s["shortcuts"], report.tokens_per_s["plain"]
    if fast and plain:
        yield f"speed: {fast:,.0f} tokens/s with the shortcuts and {plain:,.0f} without, {fast / plain:.1f} times."
    if process_bytes := report.peak_memory["process_bytes"]:
        gpus = [f"{size(held)} on GPU {number}" for number, held in enumerate(report.peak_memory["gpu_bytes"])]
        yield f"peak memory: {', '.join([*gpus, f'{size(process_bytes)} in the process'])}."
    machine = report.hardware
    parts = [*machine["gpus"], f"{machine['cores']} cores of {machine['cpu'] or machine['machine']}"]
    yield f"hardware: {', '.join(parts)}, {machine['memory_gib']} GiB."
    yield f"versions: {', '.join(f'{name} {version}' for name, version in report.versions.items())}."
