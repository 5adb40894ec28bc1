"""Lays out the rows of `evalsweep samples`."""

from collections.abc import Iterator
from typing import Any

from evalsweep.orchestrator.cli.output import Row, Table
from evalsweep.orchestrator.history import excerpts
from evalsweep.orchestrator.history.series import checkpoint_name

_EXCERPT = 240


def _fields(row: Row) -> list[tuple[str, str]]:
    capped = any(request["finish_reason"] == "length" for request in row["requests"])
    truncated = any(request["truncated"] for request in row["requests"])
    notes: list[Any] = [row["flip"], capped and "ran out of budget", truncated and "prompt cut"]
    judged = {
        "target": excerpts.start(excerpts.target(row), _EXCERPT),
        "score": ", ".join(filter(None, [excerpts.start(excerpts.metrics(row), _EXCERPT), *notes])),
    }
    if row["conversation"] is not None:
        return [*_dialogue(row), *judged.items()]
    is_extracted = isinstance(row["responses"][0], str) and row["filtered"] != row["responses"]
    extracted = row["filtered"] if is_extracted else None
    return [
        ("prompt", excerpts.end(row["prompt"], _EXCERPT)),
        ("answer", excerpts.start(excerpts.response(row), _EXCERPT)),
        ("read as", excerpts.start(", ".join(map(excerpts.brief, extracted or ())), _EXCERPT)),
        *judged.items(),
    ]


def _dialogue(row: Row) -> Iterator[tuple[str, str]]:
    for message in row["conversation"]:
        yield message["role"], excerpts.both_ends(excerpts.turn(message), _EXCERPT)
    has_turns = any((verdict["turn"] or 1) > 1 for verdict in row["verdicts"])
    for verdict in row["verdicts"]:
        which = [f"turn {verdict['turn']}" * has_turns, f"as {verdict['shown_as']}" * bool(verdict["shown_as"])]
        yield ", ".join(["judge", *filter(None, which)]), excerpts.both_ends(verdict["reasons"], 2 * _EXCERPT)


def _title(row: Row) -> str:
    filtered = "" if row["filter"] == "none" else f", {row['filter']}"
    return f"{checkpoint_name(row)}, {row['task']} ({row['variant'][:6]}), doc {row['doc_id']}{filtered}"


def cards(rows: list[Row]) -> Table:
    """Gives each sample a few lines, since texts side by side do not fit a terminal."""
    cells = [
        {"sample": _title(row), "field": name, "text": text}
        for row in rows
        for name, text in _fields(row)
        if text or name in ("answer", "assistant")
    ]
    return Table(cells, "sample", wrapped=("text",), titles=[])


def lines(rows: list[Row]) -> Table:
    """Gives each sample one line, on which a dialogue has only its first prompt and its answers."""
    flat = (row if row["conversation"] is None else _flattened(row) for row in rows)
    return Table([{"sample": _title(row), **dict(_fields(row))} for row in flat])


def _flattened(row: Row) -> Row:
    answers = [excerpts.response(row)]
    return row | {"conversation": None, "responses": answers, "filtered": answers}
