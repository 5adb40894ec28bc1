"""Reads the scores, the marks and the conversations from the log of one of Inspect's runs."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from inspect_ai.scorer import value_to_float

from evalsweep.tasks.dialogues.protocol import Played
from evalsweep.tasks.errors import InputError, place_in_trace
from evalsweep.tasks.inspect.provider import as_message
from evalsweep.tasks.redaction import redact
from evalsweep.tasks.scores import Score, number, plain

_SPREAD = re.compile(r"(^|_)(stderr|sterr|std|var)$")
_KEPT = {
    "id",
    "epoch",
    "input",
    "choices",
    "target",
    "messages",
    "output",
    "scores",
    "metadata",
    "model_usage",
    "limit",
}


def error_of(sample: Any) -> InputError:
    message = redact(" ".join(sample.error.message.split()))[:300]
    return InputError(f"sample {sample.id} raised {message}{place_in_trace(sample.error.traceback)}")


def played(log: Any, places: Mapping[Any, int]) -> Played:
    """`places` has each sample's place, by its id."""
    tries: list[list[Any]] = [[] for _ in places]
    for sample in sorted(log.samples, key=lambda sample: sample.epoch):
        tries[places[sample.id]].append(sample)
    marks: list[dict[str, Any]] = [{} for _ in places]
    scores = []
    for name, entry in _by_filter(log.results):
        values = _values(log, entry, places)
        of_entry = list(_scores(name, entry, values))
        scores += [score for score, _ in of_entry]
        # Only a mean has a part for each sample, by which two results can be paired.
        means = [score.metric for score, is_mean in of_entry if is_mean] or ["value"]
        for place, mark in enumerate(marks):
            answers = [one.scores[entry.scorer].answer for one in tries[place] if entry.scorer in (one.scores or ())]
            metrics = dict.fromkeys(means, values[place]) if place in values else {}
            mark[name] = {"metrics": metrics, "filtered": answers}
    if not scores:
        raise InputError("its scorers gave no metric.", "Give them one, such as accuracy().")
    records = [
        {
            "conversation": list(map(as_message, samples[0].messages)),
            "inspect": [sample.model_dump(mode="json", include=_KEPT, exclude_none=True) for sample in samples],
        }
        for samples in tries
    ]
    return Played(scores, marks, plain(records))


def _by_filter(results: Any) -> list[tuple[str, Any]]:
    """Names each of Inspect's scores by as much as tells it from the others. The task's headline comes first."""
    entries = list(results.scores if results else ())
    if headline := getattr(results, "headline", None):
        wanted = getattr(headline, "scorer", None), getattr(headline, "score", None)
        entries.sort(key=lambda entry: (entry.scorer != wanted[0], entry.name != wanted[1]))
    fields = [name for name in ("name", "reducer") if len({getattr(entry, name) for entry in entries}) > 1]
    if len({tuple(getattr(entry, name) for name in fields) for entry in entries}) < len(entries):
        fields.insert(0, "scorer")
    return [("/".join(filter(None, (getattr(entry, name) for name in fields))) or "none", entry) for entry in entries]


def _values(log: Any, entry: Any, places: Mapping[Any, int]) -> dict[int, Any]:
    """Returns each sample's value over its epochs, as a number where it is one."""
    of_scorer = [reduction for reduction in log.reductions or () if reduction.scorer == entry.scorer]
    reduced = next((one.samples for one in of_scorer if one.reducer == entry.reducer), ())
    values, as_number = {}, value_to_float()
    for score in reduced:
        value = score.value.get(entry.name, score.value) if isinstance(score.value, Mapping) else score.value
        if value is not None and value == value:
            values[places[score.sample_id]] = plain(value if isinstance(value, Mapping | list) else as_number(value))
    return values


def _scores(name: str, entry: Any, values: Mapping[int, Any]) -> Iterator[tuple[Score, bool]]:
    """Yields each score, and whether it is the mean of the samples' values."""
    numbers = [value for value in values.values() if isinstance(value, int | float)]
    mean = statistics.fmean(numbers) if numbers and len(numbers) == len(values) else math.nan
    by_kind: dict[bool, dict[str, Any]] = defaultdict(dict)
    for key, metric in entry.metrics.items():
        by_kind[_is_spread(metric)][key] = number(metric.value)
    # The task's own error may allow for samples that come in clusters.
    stderr = by_kind[True].get("stderr")
    if len(numbers) < 2:
        stderr = None
    elif stderr is None:
        stderr = statistics.stdev(numbers) / math.sqrt(len(numbers))
    for metric, value in (by_kind[False] or by_kind[True]).items():
        # Inspect gives 0 for the accuracy of no samples.
        value = None if entry.scored_samples == 0 else value
        is_mean = value is not None and math.isclose(value, mean, abs_tol=1e-12) and _is_of_all(entry.metrics[metric])
        count = len(numbers) if is_mean else None if entry.metrics[metric].group == "grouped" else entry.scored_samples
        yield Score(metric, name, value, stderr if is_mean else None, count, None), is_mean


def _is_spread(metric: Any) -> bool:
    """A metric by groups has its group's name, as `all2` does, so only the metric that it wraps tells what it is."""
    wrapped = metric.params.get("metric")
    return bool(_SPREAD.search(wrapped.get("name", "") if isinstance(wrapped, Mapping) else metric.name))


def _is_of_all(metric: Any) -> bool:
    """A category's score may equal the mean of all samples by chance, as when all are 0."""
    return bool(metric.group != "grouped" or metric.name == "all")
