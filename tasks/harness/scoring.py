"""Scores responses with the task's own filters, metrics and aggregations. No dataset is loaded."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from types import SimpleNamespace
from typing import Any

from lm_eval.api import group as groups
from lm_eval.api import metrics
from lm_eval.api.instance import Instance

from evalsweep.tasks.definitions import Group, Task
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.harness import building
from evalsweep.tasks.harness.lengths import length_of
from evalsweep.tasks.harness.stderr import standard_error
from evalsweep.tasks.repeats import majority, pass_at, sizes
from evalsweep.tasks.requests import Request, Response
from evalsweep.tasks.samples import Sample, thaw
from evalsweep.tasks.scores import Score, number, plain

Marks = dict[str, dict[str, Any]]
"""It maps each filter to one sample's `metrics` and its `filtered` responses."""


class _Docs(list[Any]):
    """Stands in for the dataset, from whose first document lm-eval learns the task's shape."""

    @property
    def features(self) -> dict[str, None]:
        return dict.fromkeys(self[0])


def score_task(
    task: Task, options: Mapping[str, Any], samples: Sequence[Sample], responses: Sequence[Sequence[Response]]
) -> tuple[list[Score], list[Marks]]:
    """Returns the scores and each sample's marks. `options` are those that had an effect."""
    built, rounds = _rounds(task, options, samples, responses)
    aggregations = built.aggregation()
    undefined = _undefined(samples, rounds)
    for (metric, _), error in undefined.items():
        if _needs_numbers(aggregations.get(metric, metrics.mean)):
            raise error
    marks = _over_repeats(task, built, rounds)
    if not (scores := _aggregate(marks, rounds, aggregations, built.higher_is_better())):
        raise ValueError("the task's scorer returned no metric")
    for score in scores:
        # A task's own aggregation may leave such samples out on purpose, as `nanmean` does.
        is_meant = aggregations.get(score.metric) in (metrics.nanmean, metrics.bypass_agg)
        if score.value is None and (score.metric, score.filter) in undefined and not is_meant:
            raise undefined[score.metric, score.filter]
    return scores + _rates(task, samples, responses), plain(marks)


def mark_samples(
    task: Task, options: Mapping[str, Any], samples: Sequence[Sample], responses: Sequence[Sequence[Response]]
) -> list[Marks]:
    """Returns the marks of some of a task's samples, and no score."""
    marks: list[Marks] = plain(_over_repeats(task, *_rounds(task, options, samples, responses)))
    return marks


def _rounds(
    task: Task, options: Mapping[str, Any], samples: Sequence[Sample], responses: Sequence[Sequence[Response]]
) -> tuple[Any, list[list[Marks]]]:
    """Returns lm-eval's task, and the samples' marks in each repeat."""
    docs = _Docs(thaw(sample.doc) for sample in samples)
    built = build_on(task, docs)
    built.set_config(key="num_fewshot", value=options.get("fewshot", 0))
    rows = list(zip(samples, docs, responses, strict=True))
    repeats = range(options["repeats"]) if "repeats" in options else [None]
    return built, [
        _mark(task, built, docs, [_instances(task.name, *row, repeat) for row in rows]) for repeat in repeats
    ]


def _over_repeats(task: Task, built: Any, rounds: Sequence[list[Marks]]) -> list[Marks]:
    if len(rounds) == 1:
        return rounds[0]
    same, aggregations = _equality(task, built), built.aggregation()
    return [_combine(repeated, aggregations, same) for repeated in zip(*rounds, strict=True)]


def _undefined(samples: Sequence[Sample], rounds: Sequence[Sequence[Marks]]) -> dict[tuple[str, str], InputError]:
    """Returns an error for each metric and filter by which a sample has no number, or NaN or an infinite one."""
    found: dict[tuple[str, str], dict[int, Any]] = defaultdict(dict)
    for sample, marks in (pair for of_round in rounds for pair in zip(samples, of_round, strict=True)):
        for name, mark in marks.items():
            for metric, value in mark["metrics"].items():
                parts = value if isinstance(value, tuple | list) else [value]
                if value is None or any(isinstance(part, Real) and not math.isfinite(part) for part in parts):
                    found[metric, name][sample.doc_id] = value
    errors = {}
    for (metric, name), values in found.items():
        more = f", and {len(values) - 1:,} more have no finite one" if len(values) > 1 else ""
        errors[metric, name] = InputError(
            f"sample {min(values)} has the {metric} {values[min(values)]}{more}.",
            "Its responses are kept. Have the scorer give a number, or skip NaN with `aggregation: nanmean`.",
        )
    return errors


def _needs_numbers(aggregate: Any) -> bool:
    is_lm_evals = getattr(aggregate, "__module__", None) == metrics.__name__
    return is_lm_evals and aggregate not in (metrics.nanmean, metrics.bypass_agg)


def build_on(task: Task, docs: Sequence[Any]) -> Any:
    """Builds lm-eval's object for the task, with these documents in place of its data."""
    split = _Docs(docs)

    def download(self: Any, *_: object, **__: object) -> None:
        self.dataset = defaultdict(lambda: split)

    building.seed_like_harness()
    return building.build(task, lambda _: {"download": download, "fewshot_docs": lambda _: None, "eval_docs": split})


def _mark(task: Task, built: Any, docs: Sequence[Any], instances: Sequence[Sequence[Any]]) -> list[Marks]:
    built._instances = [instance for of_doc in instances for instance in of_doc]
    built.apply_filters()
    marks: list[Marks] = [{} for _ in docs]
    for name in instances[0][0].filtered_resps:
        for doc, of_doc, mark in zip(docs, instances, marks, strict=True):
            filtered = [instance.filtered_resps[name] for instance in of_doc]
            values = built.process_results(doc, filtered)
            if length := length_of(task):  # RULER gives -1 for every other length.
                values = {str(length): values[str(length)]}
            mark[name] = {"metrics": values, "filtered": filtered}
    return marks


def _equality(task: Task, built: Any) -> Callable[[Any, Any], bool] | None:
    """Returns the test of which answers vote together, or None if the task extracts no answer to vote on."""
    if not task.config.get("filter_list") or task.config.get("unsafe_code"):
        return None
    if same_answer := building.import_functions(task.setting("same_answer")):
        return lambda one, other: bool(same_answer(one, other))
    # To gsm8k's metric, "$18" and "18." are one answer.
    settings = getattr(built, "_metric_fn_kwargs", {}).get("exact_match") or {}
    ignored = {name: value for name, value in settings.items() if "ignore" in name}

    def same(one: Any, other: Any) -> bool:
        return bool(metrics.exact_match_fn(predictions=[str(one)], references=[str(other)], **ignored)["exact_match"])

    return same


def _combine(
    rounds: Sequence[Marks], aggregations: Mapping[str, Any], same: Callable[[Any, Any], bool] | None
) -> Marks:
    """Combines one sample's marks over its repeats. The task's first metric gets pass@k and a vote."""
    combined: Marks = {}
    for name, first in rounds[0].items():
        series = {metric: [marks[name]["metrics"].get(metric) for marks in rounds] for metric in first["metrics"]}
        series = {metric: values for metric, values in series.items() if _is_averaged(metric, values, aggregations)}
        means = {metric: sum(values) / len(values) for metric, values in series.items()}
        answers = [marks[name]["filtered"][0] for marks in rounds]
        main = next(iter(first["metrics"]), "")
        if main in series and same:
            means[f"maj@{len(rounds)}"] = majority(answers, series[main], same)
        if main in series and set(series[main]) <= {0, 1}:
            means |= {f"pass@{k}": pass_at(k, series[main]) for k in sizes(len(rounds))}
        combined[name] = {"metrics": means, "filtered": answers}
    return combined


def _is_averaged(metric: str, values: Sequence[Any], aggregations: Mapping[str, Any]) -> bool:
    return aggregations.get(metric, metrics.mean) is metrics.mean and None not in map(number, values)


def _values(marks: Sequence[Marks]) -> dict[tuple[str, str], list[Any]]:
    values: dict[tuple[str, str], list[Any]] = defaultdict(list)
    for name in marks[0]:
        for mark in marks:
            for metric, value in mark[name]["metrics"].items():
                values[metric, name].append(value)
    return values


def _aggregate(
    marks: Sequence[Marks],
    rounds: Sequence[Sequence[Marks]],
    aggregations: Mapping[str, Any],
    directions: Mapping[str, Any],
) -> list[Score]:
    by_round = list(map(_values, rounds))
    values = _values(marks) if len(rounds) > 1 else by_round[0]
    scores = []
    for metric, name in by_round[0] | values:
        aggregate = aggregations.get(metric, metrics.mean)
        items = values.get((metric, name), [])
        first_round = by_round[0].get((metric, name))
        direction = None if first_round and directions.get(metric) is None else bool(directions.get(metric, True))
        if aggregate is metrics.bypass_agg:  # lm-eval scores 999 for a task that only collects answers.
            scores.append(Score(metric, name, None, None, len(first_round or items), direction))
        elif len(items) == len(first_round or marks):
            value = number(aggregate(items))
            stderr = None if value is None else number(standard_error(metric, aggregate, items))
            scores.append(Score(metric, name, value, stderr, len(items), direction))
        elif first_round:  # A metric such as BLEU is of a whole round, and has no value per sample.
            total = sum(aggregate(of_round[metric, name]) for of_round in by_round)
            scores.append(Score(metric, name, number(total / len(by_round)), None, len(first_round), direction))
    return scores


def _rates(task: Task, samples: Sequence[Sample], responses: Sequence[Sequence[Response]]) -> list[Score]:
    """Measures how often a model that reasons was cut short, which would otherwise pass for being wrong."""
    rates: dict[str, list[float]] = defaultdict(list)
    for sample, of_sample in zip(samples, responses, strict=True):
        answered = zip(sample.requests, of_sample, strict=True)
        pairs = [(request.sampling, response) for request, response in answered if request.sampling]
        if reasons := any(sampling.think_end for sampling, _ in pairs):
            # A model that says nothing at all has left nothing open.
            texts = [(sampling, response.text or "") for sampling, response in pairs]
            unclosed = [sampling.is_reasoning(text) and bool(text.strip()) for sampling, text in texts]
            rates["unclosed"].append(metrics.mean(unclosed))
        if reasons or task.setting("prefers_chat"):
            rates["length_capped"].append(metrics.mean([response.finish_reason == "length" for _, response in pairs]))
    return [
        Score(name, "none", metrics.mean(items), standard_error(name, metrics.mean, items), len(items), False)
        for name, items in rates.items()
    ]


def _instances(task: str, sample: Sample, doc: Any, responses: Sequence[Response], repeat: int | None) -> list[Any]:
    """Returns lm-eval's instances with one repeat's responses, or with all, which the task's filters then reduce."""
    instances: list[Any] = []
    for request, response in zip(sample.requests, responses, strict=True):
        if request.repeat == 0:
            arguments = (request.prompt, request.continuation)
            instances.append(Instance(request.kind, doc, arguments, len(instances), (task, sample.doc_id, 1)))
        if repeat in (None, request.repeat) or not request.sampling:
            instances[-1].resps.append(_as_harness(request, response))
    return instances


def _as_harness(request: Request, response: Response) -> Any:
    if request.sampling:
        return request.sampling.answer(response.text or "")
    return (response.logprob, response.is_greedy) if request.kind == "loglikelihood" else response.logprob


def score_group(group: Group, members: Mapping[str, Sequence[Score]]) -> list[Score]:
    results: dict[str, dict[str, Any]] = {}
    for name, scores in members.items():
        results[name] = {"sample_len": max(score.n or 0 for score in scores)}
        for score in scores:
            results[name][f"{score.metric},{score.filter}"] = float("nan") if score.value is None else score.value
            results[name][f"{score.metric}_stderr,{score.filter}"] = "N/A" if score.stderr is None else score.stderr
    config = {"group": group.name, "aggregate_metric_list": building.import_functions(group.aggregation)}
    built = groups.Group.from_config(config)
    built.get_all_tasks = lambda: [SimpleNamespace(task_name=name) for name in members]
    totals = built.aggregate(results)
    directions = {score.metric: score.higher_is_better for scores in members.values() for score in scores}
    averages = []
    for key, n in totals.get("sample_count", {}).items():
        metric, name = key.split(",", 1)
        stderr = number(totals[f"{metric}_stderr,{name}"])
        averages.append(Score(metric, name, number(totals[key]), stderr, n, directions.get(metric)))
    return averages
