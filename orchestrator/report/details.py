"""Gathers the parts of the report that read samples. Each is bounded, so that a large store gives a usable file."""

import functools
import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from evalsweep.orchestrator.history import excerpts, matching, samples, series
from evalsweep.orchestrator.history.compare import compare_pairs
from evalsweep.orchestrator.history.matching import Pair
from evalsweep.orchestrator.history.pairing import Flip
from evalsweep.orchestrator.store import sealed, shards
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.samples import thaw

_MOST_WITH_DEPTHS = 24
_BANDS = 5
_MOST_COMPARISONS = 6
_MOST_FLIPS = 1200
"""One comparison shows at most this many flips, shared out between its tasks and the two ways."""
_EXCERPT = 1500

Subjects = Sequence[Sequence[Row]]
"""It holds the scores of each subject, which is one checkpoint on one engine key."""


def needle_depths(
    database: Database, subjects: Subjects, places: dict[Any, int], names: series.Names, notices: list[str]
) -> list[dict[str, Any]]:
    """Returns the score by where in the prompt the needle lies, for the tasks that ask for one needle."""

    @functools.cache
    def bands(shard: str) -> list[int | None]:
        docs = map(thaw, shards.read_docs(database.folder, shard))
        spots = [(doc["input"].find(doc["outputs"][0]) / len(doc["input"]), len(doc["outputs"])) for doc in docs]
        return [int(depth * _BANDS) if depth >= 0 and needles == 1 else None for depth, needles in spots]

    needle_scores = [
        [row for row in rows if row["length"] and row["file"] and "niah" in row["task"]] for rows in subjects
    ]
    newest = sorted(filter(None, needle_scores), key=lambda rows: -(rows[0]["step"] or 0))[:_MOST_WITH_DEPTHS]
    depths = []
    for row in itertools.chain.from_iterable(newest):
        marks = defaultdict(list)
        try:
            sample_bands = (band for shard in row["shards"] for band in bands(shard))
            for band, sample in zip(sample_bands, sealed.read_marks(database.folder / row["file"]), strict=True):
                marks[band].append(sample[row["filter"]]["metrics"][row["metric"]])
        except InputError as error:
            notices.append(str(error))
        except LookupError:
            continue  # Not RULER's documents after all.
        cells = [[statistics.fmean(marks[n]), len(marks[n])] if n in marks else None for n in range(_BANDS)]
        if any(cells):
            result = {"subject": places[series.subject(row)], "task": row["task"], "options": names.options(row)}
            depths.append(result | {"length": row["length"], "bands": cells})
    return depths


def comparisons(
    database: Database,
    subjects: Subjects,
    named: tuple[str, str] | None,
    wanted: Filter,
    names: series.Names,
    notices: list[str],
) -> list[dict[str, Any]]:
    sides = [[matching.scores_of(database, name, wanted) for name in named]] if named else _neighbours(subjects)
    matched = filter(None, (matching.pairs(before, after, wanted) for before, after in sides))
    compared = []
    for pairs in itertools.islice(matched, _MOST_COMPARISONS):
        try:
            lines = {names.line(row) for row in pairs[0] if names.knows(row)}
            compared.append(_comparison(database, pairs) | {"lines": sorted(lines)})
        except InputError as error:
            notices.append(str(error))
    if named and not compared and not notices:
        raise InputError(
            f"{named[0]} has no task in common with {named[1]}.", "`evalsweep scores` shows what each has."
        )
    return compared


def _neighbours(subjects: Subjects) -> Iterator[Sequence[Sequence[Row]]]:
    """Yields pairs to compare: each model's newest steps in turn, then those without a step against their first."""
    lines: dict[object, list[Sequence[Row]]] = defaultdict(list)
    for scores in subjects:
        line = lines[None if scores[0]["step"] is None else series.line(scores[0])]
        if scores[0]["step"] is None or not line or line[-1][0]["step"] != scores[0]["step"]:
            line.append(scores)
    stepless = lines.pop(None, [])
    turns = itertools.zip_longest(*(reversed(list(itertools.pairwise(line))) for line in lines.values()))
    yield from (pair for turn in turns for pair in turn if pair)
    yield from ((stepless[0], other) for other in stepless[1:])


def _comparison(database: Database, pairs: Sequence[Pair]) -> dict[str, Any]:
    comparison = compare_pairs(database, pairs)
    names = series.Names([row for _, row in pairs])
    most = min(100, max(2, _MOST_FLIPS // (2 * len(pairs))))
    tasks = []
    for (_, result), row, contrast in zip(pairs, comparison.rows, comparison.contrasts, strict=True):
        flips = contrast.flips() or []
        broke = [flip for flip in flips if not flip.is_fixed][:most]
        fixed = [flip for flip in flips if flip.is_fixed][:most]
        titles = {"name": names.task(result), "metric": series.metric_name(result)}
        tasks.append(row | titles | {"flips": list(_flips(database, broke + fixed))})
    return {"a": comparison.rows[0]["a"], "b": comparison.rows[0]["b"], "notices": comparison.notices, "tasks": tasks}


def _flips(database: Database, flips: Sequence[Flip]) -> Iterator[dict[str, Any]]:
    for pair in samples.of_flips(database.folder, flips):
        after = pair[1]
        yield {name: after[name] for name in ("task", "doc_id", "flip")} | {
            "prompt": excerpts.end(after["prompt"], _EXCERPT),
            "target": excerpts.start(excerpts.target(after), _EXCERPT),
            "answers": [_both_ends(excerpts.response(sample)) for sample in pair],
            "scores": [excerpts.metrics(sample) for sample in pair],
        }


def _both_ends(text: str) -> str:
    """Cuts out the middle of a long answer, since its conclusion is at its end."""
    if len(text) <= _EXCERPT:
        return text
    half = _EXCERPT // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters ...]\n{text[-half:]}"
