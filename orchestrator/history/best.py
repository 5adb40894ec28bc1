"""Ranks checkpoints on a task or a mean of tasks, and finds those that cannot be told from the best."""

import dataclasses
import fnmatch
import statistics
from collections.abc import Sequence
from operator import itemgetter

from evalsweep.orchestrator.history import inference, series
from evalsweep.orchestrator.history.compare import check_alpha
from evalsweep.orchestrator.history.inference import Difference
from evalsweep.orchestrator.history.pairing import Contrast, Pairing
from evalsweep.orchestrator.store import queries
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.orchestrator.text import listed
from evalsweep.tasks.errors import InputError

COLUMNS: dict[str, type] = {"rank": int, "name": str, "model": str, "checkpoint": str, "step": int, "path": str}
COLUMNS |= {"engine": str, "engine_key": str}
COLUMNS |= dict.fromkeys(("value", "stderr", "difference", "low", "high", "p_holm"), float)
COLUMNS |= {"paired": bool, "tied": bool, "tasks": object, "notes": object}


@dataclasses.dataclass(frozen=True, slots=True)
class Ranking:
    rows: list[Row]
    notices: list[str]


def rank(database: Database, wanted: Filter, alpha: float) -> Ranking:
    check_alpha(alpha)
    every = [row for row in queries.scores(database, wanted, main=True) if row["value"] is not None]
    if absent := [own for own in wanted.tasks if not fnmatch.filter({row["task"] for row in every}, own)]:
        raise InputError(f"there are no such scores of {absent[0]}.", "`evalsweep scores --long` lists them.")
    firsts = series.leading(every, wanted.metrics)
    tops = {row["id"] for row in series.top_level(firsts, wanted.tasks)}
    # A task stays within its group also where a checkpoint has not come to the group's average.
    within = {(row["task"], row["variant"]) for row in firsts if row["id"] not in tops}
    rows = [row for row in firsts if (row["task"], row["variant"]) not in within]
    if not (rows := [row for row in rows if wanted.tasks or not series.is_speed(row)]):
        raise InputError("no scores match.", "`evalsweep scores` lists them.")
    names, notices = series.Names(rows), list[str]()
    measures = _one_variant_each(rows, names, notices)
    measures = _averageable(measures if wanted.tasks else _usual(measures, names, notices), wanted, notices)
    found = series.grouped((row for own in measures for row in own), series.subject).values()
    if not (whole := [own for own in found if len(own) == len(measures)]):
        raise InputError("no checkpoint has all of these tasks.", "Name fewer with -t, or one model with --model.")
    if partial := [names.subject(own[0]) for own in found if len(own) < len(measures)]:
        notices.append(f"left out, since they lack some of the tasks: {listed(partial)}.")
    whole.sort(key=lambda own: -series.sign(own[0]) * _mean(own))
    pairing = Pairing(database, alpha)
    differences, paired = [Difference(0)], [True]
    for own in whole[1:]:
        contrasts = [pairing.contrast(*pair) for pair in zip(whole[0], own, strict=True)]
        differences.append(_combined(contrasts, alpha))
        paired.append(all(contrast.matches for contrast in contrasts))
    tasks = [f"{names.task(row)}: {series.metric_name(row)}" for row in whole[0]]
    adjusted = inference.holm([own.p for own in differences])
    ranked = [
        {"rank": place + 1, "name": names.subject(own[0])}
        | {name: own[0][name] for name in ("model", "checkpoint", "step", "path", "engine", "engine_key")}
        | {"value": _mean(own), "stderr": _stderr([row["stderr"] for row in own])}
        | {"difference": found.value, "low": found.low, "high": found.high, "p_holm": p}
        | {"paired": paired[place], "tied": p is None or p >= alpha, "tasks": tasks}
        | {"notes": list(dict.fromkeys(f"{row['task']}: {note}" for row in own for note in series.caveats(row)))}
        for place, (own, found, p) in enumerate(zip(whole, differences, adjusted, strict=True))
    ]
    return Ranking(ranked, notices)


def _one_variant_each(rows: Sequence[Row], names: series.Names, notices: list[str]) -> list[list[Row]]:
    """Of each task, the variant that most checkpoints have, and a full one before a limited one."""
    chosen, others = [], []
    for own in series.grouped(rows, itemgetter("task", "length")).values():
        ranked = sorted(series.by_measure(own), key=lambda rows: (-len(rows), -(rows[0]["limit"] or float("inf"))))
        chosen.append(ranked[0])
        others += [f"{names.task(rest[0])} #{rest[0]['variant'][:6]}" for rest in ranked[1:]]
    if others:
        notices.append(f"other variants are left out: {listed(others)}. Pick them with --variant or --tag.")
    return chosen


def _usual(measures: list[list[Row]], names: series.Names, notices: list[str]) -> list[list[Row]]:
    """A task that few checkpoints have would leave only those in the ranking."""
    most = max(map(len, measures))
    if rare := [names.task(own[0]) for own in measures if len(own) <= most / 2]:
        notices.append(f"left out of the mean, since few checkpoints have them: {listed(rare)}.")
    return [own for own in measures if len(own) > most / 2]


def _averageable(measures: list[list[Row]], wanted: Filter, notices: list[str]) -> list[list[Row]]:
    """A perplexity or a BLEU score would drown the accuracies in their mean."""
    if len({(own[0]["metric"], series.sign(own[0])) for own in measures}) == 1:
        return measures
    odd = [own for own in measures if series.sign(own[0]) < 0 or any(abs(row["value"]) > 1 for row in own)]
    named = listed([f"{own[0]['task']}'s {own[0]['metric']}" for own in odd])
    if odd and (wanted.tasks or len(odd) == len(measures)):
        raise InputError(f"{named} cannot be averaged with other metrics.", "Name one task with -t, or one --metric.")
    if odd:
        notices.append(f"left out of the mean, since they are not on its scale: {named}.")
    return [own for own in measures if not any(own is other for other in odd)]


def _mean(rows: Sequence[Row]) -> float:
    return statistics.fmean(row["value"] for row in rows)


def _stderr(stderrs: Sequence[float | None]) -> float | None:
    """Of a mean of independent scores."""
    return None if None in stderrs else float(sum((own or 0) ** 2 for own in stderrs) ** 0.5 / len(stderrs))


def _combined(contrasts: Sequence[Contrast], alpha: float) -> Difference:
    parts = [own.difference for own in contrasts]
    if len(parts) == 1:
        return parts[0]
    stderr = _stderr([0 if own.test == "sign" else own.stderr for own in parts])
    return inference.unpaired(statistics.fmean(own.value for own in parts), [stderr], alpha)
