"""`evalsweep verify`."""

import contextlib
import json
import sys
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
    from evalsweep.orchestrator.single.verify.verification import Verdict


@takes(named_checkpoints, without=["model"])
def verify(
    candidates: list["Candidate"],
    as_json: Annotated[bool, Option("--json", help="Print the checks as JSON.")] = False,
) -> None:
    """Check an engine's numbers and shortcuts against plain transformers, on this machine. Nothing is stored."""
    from evalsweep.orchestrator.single.process import Trial, passing_store
    from evalsweep.orchestrator.single.verify.verification import Verification

    if candidates[1:]:
        output.print_notice(f"-c names {len(candidates)} checkpoints; verifying {candidates[-1].checkpoint.label}.")
    with (
        passing_store() as (database, log),
        contextlib.closing(Trial(candidates[-1], database, log, output.print_notice)) as trial,
    ):
        verdict = Verification(trial, lambda activity: print(activity, file=sys.stderr)).run()
        if as_json:
            print(json.dumps(verdict.as_json()))
        else:
            rows = [
                {"check": check.name, "state": "ok" if check.ok else "failed", "detail": check.detail}
                for check in verdict.checks
            ]
            output.print_rows(Format.table, rows, views.findings)
            print("", *map(printable, _summary(verdict)), sep="\n")
        if not verdict.ok:
            print(f"The engine's output is kept in {log}.", file=sys.stderr)
            raise typer.Exit(1)


def _summary(verdict: "Verdict") -> Iterator[str]:
    failed = sum(not check.ok for check in verdict.checks)
    subject = f"{verdict.checkpoint} on {verdict.engine} at {verdict.dtype}"
    yield f"FAILED: {subject}, in {failed} check(s)." if failed else f"verified: {subject}."
    fast, plain = verdict.tokens_per_s["shortcuts"], verdict.tokens_per_s["plain"]
    if fast and plain:
        yield f"speed: {fast:,.0f} tokens/s with the shortcuts and {plain:,.0f} without, {fast / plain:.1f} times."
    if process := verdict.peak_memory["process_bytes"]:
        gpus = [f"{size(held)} on GPU {number}" for number, held in enumerate(verdict.peak_memory["gpu_bytes"])]
        yield f"peak memory: {', '.join([*gpus, f'{size(process)} in the process'])}."
    machine = verdict.hardware
    parts = [*machine["gpus"], f"{machine['cores']} cores of {machine['cpu'] or machine['machine']}"]
    yield f"hardware: {', '.join(parts)}, {machine['memory_gib']} GiB."
    yield f"versions: {', '.join(f'{name} {version}' for name, version in verdict.versions.items())}."
