"""Reads samples with their responses and scores, and picks those that are wrong, cut short or flipped."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from evalsweep.orchestrator.history import matching, series
from evalsweep.orchestrator.history.pairing import Flip, Pairing
from evalsweep.orchestrator.store import queries, sealed, shards
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.samples import thaw
from evalsweep.tasks.scores import plain

_OF_RESULT: dict[str, type] = {"model": str, "checkpoint": str, "step": int, "fingerprint": str, "engine_key": str}
_OF_RESULT |= {"task": str, "task_hash": str, "variant": str, "source": str}
COLUMNS = _OF_RESULT | {"doc_id": int, "filter": str, "prompt": str}
COLUMNS |= dict.fromkeys(("target", "metrics", "responses", "filtered", "requests", "doc"), object) | {"flip": str}


class Only(NamedTuple):
    wrong: bool = False
    cut: bool = False
    flipped: bool = False


def rows(database: Database, wanted: Filter, only: Only) -> Iterator[Row]:
    if only.flipped:
        for before, after in _flipped(database, wanted):
            if (not only.wrong or after["flip"] == "broke") and (not only.cut or _is_cut(before) or _is_cut(after)):
                yield from (before, after)
        return
    for scores in series.grouped(_with_members(database, wanted), lambda row: row["id"]).values():
        filters = series.grouped(scores, lambda row: row["filter"])
        judged = {name: _judging(own, wanted.metrics) for name, own in filters.items()}
        for _, sample in samples_of(database.folder, scores[0]) if scores[0]["file"] else ():
            if (wanted.filters or wanted.metrics) and sample["filter"] not in filters:
                continue
            mark = sample["metrics"].get(judged.get(sample["filter"]))
            is_wrong = isinstance(mark, int | float) and 0 <= mark < 1
            if (is_wrong or not only.wrong) and (_is_cut(sample) or not only.cut):
                yield sample


def samples_of(store: Path, result: Row) -> Iterator[tuple[int, Row]]:
    """A row per sample and filter, each with its sample's place."""
    path = store / result["file"]
    responses = sealed.read_responses(path)
    samples = (sample for shard in result["shards"] for sample, _ in shards.read_samples(store, shard))
    for place, (sample, marks) in enumerate(zip(samples, sealed.read_marks(path), strict=True)):
        pairs = list(zip(sample.requests, responses, strict=False))
        for name, mark in marks.items():
            row = {column: result[column] for column in _OF_RESULT} | {
                "doc_id": sample.doc_id,
                "filter": name,
                "prompt": sample.requests[0].prompt,
                "target": plain(thaw(sample.target)),
                "metrics": mark["metrics"],
                "responses": [own.logprob if own.text is None else own.text for _, own in pairs],
                "filtered": mark["filtered"],
                "requests": [
                    {
                        "kind": request.kind,
                        "prompt": request.prompt,
                        "continuation": request.continuation if request.kind == "loglikelihood" else None,
                        "repeat": request.repeat,
                        "is_greedy": response.is_greedy,
                        "finish_reason": response.finish_reason,
                        "truncated": request.truncated,
                        "tokens": response.tokens,
                    }
                    for request, response in pairs
                ],
                "doc": plain(thaw(sample.doc)),
                "flip": None,
            }
            yield place, row


def of_flips(store: Path, flips: Sequence[Flip]) -> Iterator[tuple[Row, Row]]:
    """Each flipped sample, before and after."""

    def read(result: Row, places: set[int]) -> dict[int, Row]:
        found = samples_of(store, result)
        return {place: row for place, row in found if place in places and row["filter"] == result["filter"]}

    for task in dict.fromkeys(flip.b["id"] for flip in flips):
        own = [flip for flip in flips if flip.b["id"] == task]
        before, after = read(own[0].a, {flip.place_a for flip in own}), read(own[0].b, {flip.place_b for flip in own})
        for flip in own:
            way = {"flip": "fixed" if flip.is_fixed else "broke"}
            yield before[flip.place_a] | way, after[flip.place_b] | way


def _with_members(database: Database, wanted: Filter) -> list[Row]:
    """A group stands for its tasks."""
    found = queries.scores(database, wanted)
    known = {row["id"] for row in found}
    for group in series.leading(row for row in found if row["members"] and wanted.tasks):
        added = [row for row in queries.members(database, group, wanted) if row["id"] not in known]
        known |= {row["id"] for row in added}
        found += added
    return found


def _judging(scores: Sequence[Row], metrics: Sequence[str]) -> str | None:
    """The metric by which a sample is right or wrong."""
    graded = [row for row in scores if series.sign(row) > 0 and row["value"] is not None and 0 <= row["value"] <= 1]
    return next((row["metric"] for row in series.leading(graded, metrics)), None)


def _is_cut(sample: Row) -> bool:
    return any(own["finish_reason"] == "length" or own["truncated"] for own in sample["requests"])


def _flipped(database: Database, wanted: Filter) -> Iterator[tuple[Row, Row]]:
    if len(wanted.checkpoints) != 2:
        raise InputError("--flipped takes two checkpoints.", "Name them in order: -c BEFORE -c AFTER.")
    before, after = (matching.scores_of(database, name, wanted) for name in wanted.checkpoints)
    pairing, any_paired = Pairing(database), False
    for pair in matching.pairs(before, after, wanted):
        if (flips := pairing.contrast(*pair).flips()) is not None:
            any_paired = True
            yield from of_flips(database.folder, flips)
    if not any_paired:
        raise InputError(
            "the two have no task with the same documents and right or wrong answers.", "`evalsweep compare` says why."
        )
