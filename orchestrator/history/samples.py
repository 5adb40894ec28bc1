"""Reads samples with their responses and scores, and picks those that are wrong, cut short or flipped."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from evalsweep.orchestrator.history import matching, scores, series, smooth
from evalsweep.orchestrator.history.choices import ChoiceReader
from evalsweep.orchestrator.history.pairing import Flip, Pairing
from evalsweep.orchestrator.store import columns, sealed, shards
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Request, Response
from evalsweep.tasks.samples import Sample, thaw
from evalsweep.tasks.scores import plain

_RESULT_COLUMNS: dict[str, type] = {"model": str, "checkpoint": str, "step": int, "fingerprint": str, "engine_key": str}
_RESULT_COLUMNS |= {"task": str, "task_hash": str, "variant": str, "source": str}
COLUMNS = _RESULT_COLUMNS | {"doc_id": int, "filter": str, "prompt": str}
COLUMNS |= dict.fromkeys(("target", "metrics", "responses", "filtered", "requests", "doc"), object) | {"flip": str}
COLUMNS |= dict.fromkeys(("conversation", "verdicts"), object)


class SampleFilter(NamedTuple):
    """Keeps only the samples that are all of these."""

    wrong: bool = False
    cut: bool = False
    flipped: bool = False


def rows(
    database: Database, wanted: Filter, only: SampleFilter, notice: scores.Notice = scores.ignore
) -> Iterator[Row]:
    if only.flipped:
        for before, after in _flipped(database, wanted):
            if (not only.wrong or after["flip"] == "broke") and (not only.cut or _is_cut(before) or _is_cut(after)):
                yield from (before, after)
        return
    choices = ChoiceReader(database.folder)
    for result in series.grouped(_with_members(database, wanted, notice), lambda row: row["id"]).values():
        if not result[0]["file"]:
            continue
        filters = series.grouped(result, lambda row: row["filter"])
        metrics = {name: _deciding_metric(filter_scores, wanted.metrics) for name, filter_scores in filters.items()}
        smoothed = choices.marks(result[0]) if (asked := smooth.named(wanted.metrics)) else {}
        for place, sample in samples_of(database.folder, result[0]):
            sample["metrics"] |= {name: smoothed[name][place] for name in asked if place in smoothed.get(name, ())}
            if (wanted.filters or wanted.metrics) and sample["filter"] not in filters:
                continue
            mark = sample["metrics"].get(metrics.get(sample["filter"]))
            is_wrong = isinstance(mark, int | float) and 0 <= mark < 1
            if (is_wrong or not only.wrong) and (_is_cut(sample) or not only.cut):
                yield sample


def samples_of(store: Path, result: Row) -> Iterator[tuple[int, Row]]:
    """Yields a row for each sample and filter, with its sample's place."""
    path = store / result["file"]
    further = columns.read(store, result["task_hash"])
    samples = (sample for shard in result["shards"] for sample, _ in shards.read_samples(store, shard))
    exchanges = _of_dialogue(path, samples) if sealed.is_dialogue(path) else _of_requests(path, samples)
    for place, ((sample, asked), marks) in enumerate(zip(exchanges, sealed.read_marks(path), strict=True)):
        asked["doc"] = columns.of_document(further, place, plain(thaw(sample.doc)))
        for name, mark in marks.items():
            row = dict.fromkeys(COLUMNS) | {column: result[column] for column in _RESULT_COLUMNS} | asked
            yield place, row | {"filter": name, "metrics": mark["metrics"], "filtered": mark["filtered"]}


def _of_requests(path: Path, samples: Iterator[Sample]) -> Iterator[tuple[Sample, Row]]:
    responses = sealed.read_responses(path)
    for sample in samples:
        yield sample, exchange(sample, list(itertools.islice(responses, len(sample.requests))))


def _of_dialogue(path: Path, samples: Iterator[Sample]) -> Iterator[tuple[Sample, Row]]:
    """Only a conversation's first prompt is kept, since the later ones repeat it."""
    for sample, (record, responses) in zip(samples, sealed.read_dialogues(path), strict=True):
        requests = tuple(Request("generate_until", turn["prompt"] or "") for turn in record["turns"])
        row = exchange(dataclasses.replace(sample, requests=requests or sample.requests), responses)
        for request, turn in zip(row["requests"], record["turns"], strict=True):
            request["truncated"] = turn["cut"]
        yield sample, row | {name: record[name] for name in ("conversation", "verdicts")}


def exchange(sample: Sample, responses: Sequence[Response]) -> Row:
    """Returns what a sample asked, and what came back."""
    requests = [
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
        for request, response in zip(sample.requests, responses, strict=False)
    ]
    return {
        "doc_id": sample.doc_id,
        "prompt": sample.requests[0].prompt,
        "target": plain(thaw(sample.target)),
        "responses": [response.logprob if response.text is None else response.text for response in responses],
        "requests": requests,
    }


def of_flips(store: Path, flips: Sequence[Flip]) -> Iterator[tuple[Row, Row]]:
    """Yields each flipped sample, before and after."""

    def read(result: Row, places: set[int]) -> dict[int, Row]:
        samples = samples_of(store, result)
        return {place: row for place, row in samples if place in places and row["filter"] == result["filter"]}

    for result_id in dict.fromkeys(flip.b["id"] for flip in flips):
        task_flips = [flip for flip in flips if flip.b["id"] == result_id]
        before = read(task_flips[0].a, {flip.place_a for flip in task_flips})
        after = read(task_flips[0].b, {flip.place_b for flip in task_flips})
        for flip in task_flips:
            way = {"flip": "fixed" if flip.is_fixed else "broke"}
            yield before[flip.place_a] | way, after[flip.place_b] | way


def _with_members(database: Database, wanted: Filter, notice: scores.Notice) -> list[Row]:
    """Returns the wanted scores, and those of the tasks of each group or suite that is named."""
    rows = scores.read(database, wanted, notice=notice)
    for text in scores.unmatched(wanted, rows):
        notice(text)
    ids = {row["id"] for row in rows}
    rows += [part for row in rows for _, part in row.get("parts", ()) if part["id"] not in ids]
    ids = {row["id"] for row in rows}
    for group in series.leading(row for row in rows if row["members"] and wanted.tasks):
        added = [row for row in scores.members(database, group, wanted) if row["id"] not in ids]
        ids |= {row["id"] for row in added}
        rows += added
    return rows


def _deciding_metric(rows: Sequence[Row], metrics: Sequence[str]) -> str | None:
    """Returns the metric by which a sample is right or wrong."""
    graded = [row for row in rows if series.sign(row) > 0 and row["value"] is not None and 0 <= row["value"] <= 1]
    graded = [row for row in graded if row["metric"] not in smooth.METRICS]
    return next((row["metric"] for row in series.leading(graded, metrics)), "acc" if smooth.named(metrics) else None)


def _is_cut(sample: Row) -> bool:
    return any(request["finish_reason"] == "length" or request["truncated"] for request in sample["requests"])


def _flipped(database: Database, wanted: Filter) -> Iterator[tuple[Row, Row]]:
    if len(wanted.checkpoints) != 2:
        raise InputError("--flipped takes two checkpoints.", "Name them in order: -c BEFORE -c AFTER.")
    before, after = (matching.scores_of(database, name, wanted) for name in wanted.checkpoints)
    pairing = Pairing(database)
    any_paired = False
    for pair in matching.pairs(before, after, wanted):
        if (flips := pairing.contrast(*pair).flips()) is not None:
            any_paired = True
            yield from of_flips(database.folder, flips)
    if not any_paired:
        raise InputError(
            "the two have no task with the same documents and right or wrong answers.", "`evalsweep compare` says why."
        )
