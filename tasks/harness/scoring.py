"""Scores responses with the task's own filters, metrics and aggregations. No dataset is loaded."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from lm_eval.api import group as groups
from lm_eval.api import metrics
from lm_eval.api.instance import Instance

from evalsweep.tasks.definitions import Group, Task
from evalsweep.tasks.harness import building
from evalsweep.tasks.harness.lengths import length_of
from evalsweep.tasks.harness.stderr import standard_error
from evalsweep.tasks.repeats import majority, pass_at, sizes
from evalsweep.tasks.requests import Request, Response
from evalsweep.tasks.samples import Sample, thaw
from evalsweep.tasks.scores import Score, number, plain

Marks = dict[str, dict[str, Any]]
"""For each filter, one sample's `metrics` and its `filtered` responses."""


class _Docs(list[Any]):
    """Stands in for the dataset, from whose first document lm-eval learns the task's shape."""

    @property
    def features(self) -> dict[str, None]:
        return dict.fromkeys(self[0])


def score_task(
    task: Task, options: Mapping[str, Any], samples: Sequence[Sample], responses: Sequence[Sequence[Response]]
) -> tuple[list[Score], list[Marks]]:
    """`options` are those that had an effect."""
    docs = _Docs(thaw(sample.doc) for sample in samples)
    built = build_on(task, docs)
    built.set_config(key="num_fewshot", value=options.get("fewshot", 0))
    rows = list(zip(samples, docs, responses, strict=True))
    repeats = range(options["repeats"]) if "repeats" in options else [None]
    rounds = [_mark(task, built, docs, [_instances(task.name, *row, repeat) for row in rows]) for repeat in repeats]
    aggregations = built.aggregation()
    marks = rounds[0]
    if len(rounds) > 1:
        same = _equality(task, built)
        marks = [_combine(own, aggregations, same) for own in zip(*rounds, strict=True)]
    if not (scores := _aggregate(marks, rounds, aggregations, built.higher_is_better())):
        raise ValueError("the task's scorer returned no metric")
    return scores + _rates(task, samples, responses), plain(marks)


def build_on(task: Task, docs: Sequence[Any]) -> Any:
    """lm-eval's object for the task, with these documents in place of its data."""
    own = _Docs(docs)

    def download(self: Any, *_: object, **__: object) -> None:
        self.dataset = defaultdict(lambda: own)

    building.seed_like_harness()
    return building.build(task, lambda _: {"download": download, "fewshot_docs": lambda _: None, "eval_docs": own})


def _mark(task: Task, built: Any, docs: Sequence[Any], instances: Sequence[Sequence[Any]]) -> list[Marks]:
    built._instances = [instance for own in instances for instance in own]
    built.apply_filters()
    marks: list[Marks] = [{} for _ in docs]
    for name in instances[0][0].filtered_resps:
        for doc, own, mark in zip(docs, instances, marks, strict=True):
            filtered = [instance.filtered_resps[name] for instance in own]
            found = built.process_results(doc, filtered)
            if length := length_of(task):  # RULER gives -1 for every other length.
                found = {str(length): found[str(length)]}
            mark[name] = {"metrics": found, "filtered": filtered}
    return marks


def _equality(task: Task, built: Any) -> Callable[[Any, Any], bool] | None:
    """Which answers vote together. None for a task that extracts no answer to vote on."""
    if not task.config.get("filter_list") or task.config.get("unsafe_code"):
        return None
    if own := building.import_functions(task.setting("same_answer")):
        return lambda one, other: bool(own(one, other))
    # To gsm8k's metric, "$18" and "18." are one answer.
    settings = getattr(built, "_metric_fn_kwargs", {}).get("exact_match") or {}
    ignored = {name: value for name, value in settings.items() if "ignore" in name}

    def same(one: Any, other: Any) -> bool:
        return bool(metrics.exact_match_fn(predictions=[str(one)], references=[str(other)], **ignored)["exact_match"])

    return same


def _combine(
    rounds: Sequence[Marks], aggregations: Mapping[str, Any], same: Callable[[Any, Any], bool] | None
) -> Marks:
    """One sample's marks over its repeats. The task's first metric gets pass@k and a vote."""
    combined: Marks = {}
    for name, first in rounds[0].items():
        found = {metric: [own[name]["metrics"].get(metric) for own in rounds] for metric in first["metrics"]}
        found = {metric: values for metric, values in found.items() if _is_averaged(metric, values, aggregations)}
        means = {metric: sum(values) / len(values) for metric, values in found.items()}
        answers = [own[name]["filtered"][0] for own in rounds]
        main = next(iter(first["metrics"]), "")
        if main in found and same:
            means[f"maj@{len(rounds)}"] = majority(answers, found[main], same)
        if main in found and set(found[main]) <= {0, 1}:
            means |= {f"pass@{k}": pass_at(k, found[main]) for k in sizes(len(rounds))}
        combined[name] = {"metrics": means, "filtered": answers}
    return combined


def _is_averaged(metric: str, values: Sequence[Any], aggregations: Mapping[str, Any]) -> bool:
    return aggregations.get(metric, metrics.mean) is metrics.mean and all(number(own) is not None for own in values)


def _values(marks: Sequence[Marks]) -> dict[tuple[str, str], list[Any]]:
    values: dict[tuple[str, str], list[Any]] = defaultdict(list)
    for name in marks[0]:
        for mark in marks:
            for metric, value in mark[name]["metrics"].items():
                values[metric, name].append(value)
    return values


def _aggregate(
    marks: Sequence[Marks], rounds: Sequence[Sequence[Marks]], aggregations: Mapping[str, Any], up: Mapping[str, Any]
) -> list[Score]:
    each = [_values(own) for own in rounds]
    values = _values(marks) if len(rounds) > 1 else each[0]
    scores = []
    for metric, name in each[0] | values:
        aggregate = aggregations.get(metric, metrics.mean)
        items, once = values.get((metric, name), []), each[0].get((metric, name))
        direction = None if once and up.get(metric) is None else bool(up.get(metric, True))
        if aggregate is metrics.bypass_agg:  # lm-eval scores 999 for a task that only collects answers.
            scores.append(Score(metric, name, None, None, len(once or items), direction))
        elif len(items) == len(once or marks):
            value = number(aggregate(items))
            stderr = None if value is None else number(standard_error(metric, aggregate, items))
            scores.append(Score(metric, name, value, stderr, len(items), direction))
        elif once:  # Such as BLEU, which is of a whole round and has no value per sample.
            total = sum(aggregate(own[metric, name]) for own in each)
            scores.append(Score(metric, name, number(total / len(each)), None, len(once), direction))
    return scores


def _rates(task: Task, samples: Sequence[Sample], responses: Sequence[Sequence[Response]]) -> list[Score]:
    """How often a model that reasons was cut short, which would otherwise pass for being wrong."""
    found: dict[str, list[float]] = defaultdict(list)
    for sample, own in zip(samples, responses, strict=True):
        pairs = [(asked.sampling, given) for asked, given in zip(sample.requests, own, strict=True) if asked.sampling]
        if reasons := any(sampling.think_end for sampling, _ in pairs):
            # A model that says nothing at all has left nothing open.
            unclosed = [how.is_reasoning(text := given.text or "") and bool(text.strip()) for how, given in pairs]
            found["unclosed"].append(metrics.mean(unclosed))
        if reasons or task.setting("prefers_chat"):
            found["length_capped"].append(metrics.mean([given.finish_reason == "length" for _, given in pairs]))
    return [
        Score(name, "none", metrics.mean(items), standard_error(name, metrics.mean, items), len(items), False)
        for name, items in found.items()
    ]


def _instances(task: str, sample: Sample, doc: Any, responses: Sequence[Response], repeat: int | None) -> list[Any]:
    """With one repeat's responses alone, or with all, which the task's own filters then reduce."""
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
    found: dict[str, dict[str, Any]] = {}
    for name, scores in members.items():
        found[name] = {"sample_len": max(score.n or 0 for score in scores)}
        for score in scores:
            found[name][f"{score.metric},{score.filter}"] = float("nan") if score.value is None else score.value
            found[name][f"{score.metric}_stderr,{score.filter}"] = "N/A" if score.stderr is None else score.stderr
    config = {"group": group.name, "aggregate_metric_list": building.import_functions(group.aggregation)}
    built = groups.Group.from_config(config)
    built.get_all_tasks = lambda: [SimpleNamespace(task_name=name) for name in members]
    totals = built.aggregate(found)
    directions = {score.metric: score.higher_is_better for scores in members.values() for score in scores}
    averages = []
    for key, n in totals.get("sample_count", {}).items():
        metric, name = key.split(",", 1)
        stderr = number(totals[f"{metric}_stderr,{name}"])
        averages.append(Score(metric, name, number(totals[key]), stderr, n, directions.get(metric)))
    return averages
