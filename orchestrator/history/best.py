"""Ranks checkpoints on a task or a mean of tasks, and finds those that cannot be told from the best."""

import dataclasses
import fnmatch
import statistics
from collections.abc import Container, Sequence
from operator import itemgetter

from evalsweep.orchestrator.history import inference, intervals, series
from evalsweep.orchestrator.history import scores as score_reader
from evalsweep.orchestrator.history.compare import check_settings
from evalsweep.orchestrator.history.inference import Difference
from evalsweep.orchestrator.history.pairing import Contrast, Pairing
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.orchestrator.text import listed
from evalsweep.tasks.errors import InputError

COLUMNS: dict[str, type] = {"rank": int, "name": str, "model": str, "checkpoint": str, "step": int, "path": str}
COLUMNS |= {"engine": str, "engine_key": str}
COLUMNS |= dict.fromkeys(("value", "stderr", "difference", "low", "high", "p_holm"), float)
COLUMNS |= {"paired": bool, "tied": bool, "tasks": object, "notes": object, "value_low": float, "value_high": float}


@dataclasses.dataclass(frozen=True, slots=True)
class Ranking:
    rows: list[Row]
    notices: list[str]
    sign: int
    """It is 1 where a higher value is better, and -1 where a lower one is."""


def rank(database: Database, wanted: Filter, alpha: float, paths: Container[str] | None = None) -> Ranking:
    """With `paths`, only the checkpoints at those are ranked."""
    check_settings(alpha)
    notices: list[str] = []
    rows = [row for row in _ranked_scores(database, wanted, notices) if paths is None or row["path"] in paths]
    if not rows:
        raise InputError("no scores match.", "`evalsweep scores` lists them.")
    names = series.Names(rows)
    measures = _one_variant_each(rows, names, notices)
    if not wanted.tasks:
        measures = _without_rare(measures, names, notices)
    measures = _averageable(measures, wanted, notices)
    subjects = series.grouped((row for scores in measures for row in scores), series.subject).values()
    if not (complete := [scores for scores in subjects if len(scores) == len(measures)]):
        raise InputError("no checkpoint has all of these tasks.", "Name fewer with -t, or one model with --model.")
    if partial := [names.subject(scores[0]) for scores in subjects if len(scores) < len(measures)]:
        notices.append(f"left out, since they lack some of the tasks: {listed(partial)}.")
    complete = _without_twins(complete, names, notices)
    complete.sort(key=lambda scores: -series.sign(scores[0]) * _mean(scores))
    pairing = Pairing(database, alpha)
    differences, paired = [Difference(0)], [True]
    for scores in complete[1:]:
        contrasts = [pairing.contrast(*pair) for pair in zip(complete[0], scores, strict=True)]
        differences.append(_combined(contrasts, alpha))
        paired.append(all(contrast.matches for contrast in contrasts))
    tasks = [f"{names.task(row)}: {series.metric_name(row)}" for row in complete[0]]
    adjusted = inference.holm([difference.p for difference in differences])
    ranked = [
        {"rank": place + 1, "name": names.subject(scores[0])}
        | {name: scores[0][name] for name in ("model", "checkpoint", "step", "path", "engine", "engine_key")}
        | {"value": _mean(scores), "stderr": _stderr([row["stderr"] for row in scores])}
        | {"difference": difference.value, "low": difference.low, "high": difference.high, "p_holm": p}
        | {"paired": paired[place], "tied": p is None or p >= alpha, "tasks": tasks}
        | {"notes": list(dict.fromkeys(f"{row['task']}: {note}" for row in scores for note in series.caveats(row)))}
        | dict(zip(("value_low", "value_high"), _interval(scores), strict=True))
        for place, (scores, difference, p) in enumerate(zip(complete, differences, adjusted, strict=True))
    ]
    return Ranking(ranked, notices, series.sign(complete[0][0]))


def _ranked_scores(database: Database, wanted: Filter, notices: list[str]) -> list[Row]:
    """Returns one score of each result of a top-level task. Speeds count only if they are named."""
    scores = score_reader.read(database, wanted, main=True, notice=notices.append)
    if not (scores := [row for row in scores if row["value"] is not None]) and notices:
        raise InputError(notices[0], "`evalsweep scores --long` lists what there is.")
    notices += score_reader.unmatched(wanted, scores)
    notices += score_reader.divergence_notices(score_reader.diverged(database, wanted))
    if absent := [pattern for pattern in wanted.tasks if not fnmatch.filter({row["task"] for row in scores}, pattern)]:
        raise InputError(f"there are no such scores of {absent[0]}.", "`evalsweep scores --long` lists them.")
    leading = series.leading(scores, wanted.metrics)
    top_ids = {row["id"] for row in series.top_level(leading, wanted.tasks)}
    # A task stays within its group also where a checkpoint has not come to the group's average.
    members = {(row["task"], row["variant"]) for row in leading if row["id"] not in top_ids}
    rows = [row for row in leading if (row["task"], row["variant"]) not in members]
    if not (rows := [row for row in rows if wanted.tasks or not series.is_speed(row)]):
        raise InputError("no scores match.", "`evalsweep scores` lists them.")
    return rows


def _without_twins(subjects: list[list[Row]], names: series.Names, notices: list[str]) -> list[list[Row]]:
    """Drops a final save that has the weights of one of its run's checkpoints, or its step and all its scores."""

    def traits(scores: Sequence[Row]) -> list[object]:
        first, values = scores[0], tuple(row["value"] for row in scores)
        return [(series.line(first), first["fingerprint"]), (series.line(first), first["step"], values)]

    numbered = {trait: scores for scores in subjects if series.has_number(scores[0]) for trait in traits(scores)}
    kept = []
    for scores in subjects:
        twins = [numbered[trait] for trait in traits(scores) if trait in numbered]
        if twins and not series.has_number(scores[0]):
            notices.append(
                f"{names.subject(scores[0])} is the same as {names.subject(twins[0][0])}, and is ranked once."
            )
        else:
            kept.append(scores)
    return kept


def _one_variant_each(rows: Sequence[Row], names: series.Names, notices: list[str]) -> list[list[Row]]:
    """Picks of each task the variant that most checkpoints have, and a full one before a limited one."""
    chosen, others = [], []
    for task_rows in series.grouped(rows, itemgetter("task", "length")).values():
        ranked = series.by_measure(task_rows)
        ranked.sort(key=lambda scores: (-len(scores), -(scores[0]["limit"] or float("inf"))))
        chosen.append(ranked[0])
        others += [f"{names.task(scores[0])} #{scores[0]['variant'][:6]}" for scores in ranked[1:]]
    if others:
        notices.append(f"other variants are left out: {listed(others)}. Pick them with --variant or --tag.")
    return chosen


def _without_rare(measures: list[list[Row]], names: series.Names, notices: list[str]) -> list[list[Row]]:
    """Drops the tasks that few checkpoints have, which would leave only those checkpoints in the ranking."""
    most = max(map(len, measures))
    if rare := [names.task(scores[0]) for scores in measures if len(scores) <= most / 2]:
        notices.append(f"left out of the mean, since few checkpoints have them: {listed(rare)}.")
    return [scores for scores in measures if len(scores) > most / 2]


def _averageable(measures: list[list[Row]], wanted: Filter, notices: list[str]) -> list[list[Row]]:
    """Drops the metrics on another scale. A perplexity or a BLEU score would drown the accuracies in their mean."""
    if len({(rows[0]["metric"], series.sign(rows[0])) for rows in measures}) == 1:
        return measures
    off_scale = [rows for rows in measures if series.sign(rows[0]) < 0 or any(abs(row["value"]) > 1 for row in rows)]
    named = listed([f"{rows[0]['task']}'s {rows[0]['metric']}" for rows in off_scale])
    if off_scale and (wanted.tasks or len(off_scale) == len(measures)):
        raise InputError(f"{named} cannot be averaged with other metrics.", "Name one task with -t, or one --metric.")
    if off_scale:
        notices.append(f"left out of the mean, since they are not on its scale: {named}.")
    return [rows for rows in measures if not any(rows is other for other in off_scale)]


def _mean(rows: Sequence[Row]) -> float:
    return statistics.fmean(row["value"] for row in rows)


def _interval(rows: Sequence[Row]) -> intervals.Interval:
    return intervals.of_sum(_mean(rows), [(1 / len(rows), row) for row in rows]) if rows[1:] else intervals.of(rows[0])


def _stderr(stderrs: Sequence[float | None]) -> float | None:
    """Returns the standard error of a mean of independent scores."""
    return None if None in stderrs else float(sum((stderr or 0) ** 2 for stderr in stderrs) ** 0.5 / len(stderrs))


def _combined(contrasts: Sequence[Contrast], alpha: float) -> Difference:
    differences = [contrast.difference for contrast in contrasts]
    if len(differences) == 1:
        return differences[0]
    return inference.summed([(1 / len(differences), difference) for difference in differences], alpha)
