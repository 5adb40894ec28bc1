"""Lays out the rows of `evalsweep samples`."""

from typing import Any

from evalsweep.orchestrator.cli.output import Row, Table
from evalsweep.orchestrator.history import excerpts
from evalsweep.orchestrator.history.series import checkpoint_name

_EXCERPT = 240


def _fields(row: Row) -> dict[str, str]:
    capped = any(request["finish_reason"] == "length" for request in row["requests"])
    truncated = any(request["truncated"] for request in row["requests"])
    notes: list[Any] = [row["flip"], capped and "ran out of budget", truncated and "prompt cut"]
    is_extracted = isinstance(row["responses"][0], str) and row["filtered"] != row["responses"]
    extracted = row["filtered"] if is_extracted else None
    return {
        "prompt": excerpts.end(row["prompt"], _EXCERPT),
        "answer": excerpts.start(excerpts.response(row), _EXCERPT),
        "read as": excerpts.start(", ".join(map(excerpts.brief, extracted or ())), _EXCERPT),
        "target": excerpts.start(excerpts.target(row), _EXCERPT),
        "score": ", ".join(filter(None, [excerpts.start(excerpts.metrics(row), _EXCERPT), *notes])),
    }


def _title(row: Row) -> str:
    filtered = "" if row["filter"] == "none" else f", {row['filter']}"
    return f"{checkpoint_name(row)}, {row['task']} ({row['variant'][:6]}), doc {row['doc_id']}{filtered}"


def cards(rows: list[Row]) -> Table:
    """Gives each sample a few lines, since texts side by side do not fit a terminal."""
    cells = [
        {"sample": _title(row), "field": name, "text": text}
        for row in rows
        for name, text in _fields(row).items()
        if text or name == "answer"
    ]
    return Table(cells, "sample", wrapped=("text",), titles=[])


def lines(rows: list[Row]) -> Table:
    return Table([{"sample": _title(row), **_fields(row)} for row in rows])
