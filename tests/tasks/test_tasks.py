"""Definitions, options, frozen documents and standard errors."""

import datetime
import decimal
import random
import re
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest

from evalsweep.orchestrator.scoring.scorer import Scored, ScoreGroup
from evalsweep.tasks.catalog import HARNESS, Catalog
from evalsweep.tasks.definitions import Function, Group, walk
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.harness.index import harness_index
from evalsweep.tasks.options import resolve_sampling
from evalsweep.tasks.requests import Request, Response, Sampling
from evalsweep.tasks.samples import Sample, freeze, thaw
from evalsweep.tasks.scores import Score
from support.user import DEFINITIONS, ROOT


def test_groups_and_tags_expand_as_in_lm_eval(monkeypatch):
    from lm_eval.api.group import Group as TheirGroup
    from lm_eval.tasks import TaskManager, _factory, _yaml_loader

    from evalsweep.tasks.harness.index import harness_folder

    def unloaded(config):
        return SimpleNamespace(task_name=config["task"], config=config)

    def comparable(config):
        config = walk(config, Function, lambda function: str(function.folder / function.name))
        return {key: value for key, value in config.items() if key not in ("metadata", "tag")}

    def theirs(item):
        if isinstance(item, TheirGroup):
            return item.name, [theirs(member) for member in item]
        return comparable(item.config)

    def ours(item):
        return (
            (item.name, [ours(member) for member in item.members])
            if isinstance(item, Group)
            else comparable(item.config)
        )

    monkeypatch.setattr(_factory, "ConfigurableTask", unloaded)
    monkeypatch.setattr(_factory, "load_yaml", lambda path, **_: _yaml_loader.load_yaml(path, resolve_func=False))
    folders = [
        harness_folder() / name for name in ("arc", "bbh", "leaderboard", "mmlu/default", "glue", "tinyBenchmarks")
    ]
    manager = TaskManager(include_path=[*folders, DEFINITIONS], include_defaults=False)
    catalog = Catalog([DEFINITIONS])
    for name in ("mmlu", "bbh", "leaderboard", "ai2_arc", "glue", "tinyBenchmarks", "exam", "arithmetic"):
        built = manager._load_spec(name)
        expected = list(map(theirs, built if isinstance(built, list) else [built]))
        assert list(map(ours, catalog.resolve(name))) == expected, name


def test_definition_hash_follows_the_code_and_not_the_folder(tmp_path):
    def digest(folder):
        return Catalog([folder]).resolve("choose")[0].digest()

    copy = shutil.copytree(DEFINITIONS, tmp_path / "copy")
    assert digest(copy) == digest(DEFINITIONS)
    (copy / "sums.py").write_text("import helper\n")
    seen = {digest(DEFINITIONS)}
    for text in ("x = 1", "x = 2"):
        (copy / "helper.py").write_text(text)
        seen.add(digest(copy))
    assert len(seen) == 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("task: mine\ndoc_to_text: [", "perhaps because .*mine.yaml cannot be read"),
        ("task: mine\ninclude: mine.yaml", "includes itself"),
        ("group: mine\ntask: [arc_easy, {task: arc_easy, num_fewshot: 1}]", "arc_easy twice, with different settings"),
        ("group: mine\ntask: [arc_easy]\naggregate_metric_list: [acc]", "faulty aggregate_metric_list"),
        ("task: mine\ndataset_kwargs: [x]", "faulty dataset_kwargs"),
        ("group: mine\ntask: [mine]", "contains itself"),
        ("group: mine\ntask: [arc_esy]", "unknown task 'arc_esy' in the group mine.\nDid you mean arc_easy"),
    ],
)
def test_faulty_definition_is_named(tmp_path, text, cause):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        Catalog([tmp_path]).resolve("mine")


@pytest.mark.parametrize(
    ("task", "user", "expected"),
    [
        ({"until": "\n"}, {}, Sampling(256, ("\n",))),
        ({"do_sample": False, "temperature": 0.7, "top_p": 0.9}, {}, Sampling(256)),
        ({"do_sample": False, "temperature": 0}, {"temperature": 0.6, "top_k": -1}, Sampling(256, temperature=0.6)),
        ({"do_sample": True}, {}, Sampling(256, temperature=1.0)),
        ({"do_sample": True, "temperature": 0.2}, {"do_sample": False}, Sampling(256)),
        ({"do_sample": True, "temperature": 0.2}, {"temperature": 0}, Sampling(256)),
        ({"max_gen_toks": 512, "num_beams": 10}, {"max_tokens": 9, "num_beams": 1}, Sampling(9)),
    ],
)
def test_sampling_is_resolved(task, user, expected):
    assert resolve_sampling(task, user) == expected


@pytest.mark.parametrize(
    "user",
    [{"do_sample": True}, {"do_sample": False, "temperature": 1}, {"top_p": 2}, {"max_tokens": 0}, {"num_beams": 4}],
)
def test_sampling_that_makes_no_sense_is_refused(user):
    with pytest.raises(InputError):
        resolve_sampling({"temperature": 0}, user)


def test_task_class_is_scored_without_its_dataset(tmp_path):
    from evalsweep.tasks.harness.scoring import score_task

    (tmp_path / "custom.py").write_text(
        "from lm_eval.api.task import ConfigurableTask\n"
        "class Custom(ConfigurableTask):\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config={'doc_to_text': 'q', 'doc_to_target': 'a', 'test_split': 'test'})\n"
        "        assert 'q' in self.dataset['test'][0]\n"
    )
    (tmp_path / "custom.yaml").write_text("task: custom\nclass: !function custom.Custom\n")
    request = Request("generate_until", "?", sampling=Sampling(1))
    samples = [Sample(n, freeze({"q": "?", "a": answer}), "", (request,)) for n, answer in enumerate("xy")]
    scores, _ = score_task(Catalog([tmp_path]).resolve("custom")[0], {}, samples, [[Response("", "x")]] * 2)
    assert [(score.metric, score.value, score.stderr) for score in scores] == [("exact_match", 0.5, 0.5)]


def test_average_that_leaves_out_a_member_says_so():
    def scored(metric):
        return Scored([Score(metric, "none", 0.5, 0.1, 10, True)], 0, 0)

    group = Group("both", (), [{"metric": "acc"}])
    assert ScoreGroup(group, {"a": scored("acc"), "b": scored("acc")}, 60).in_fork(None, None).caveat is None
    assert (
        "lack it, such as b"
        in ScoreGroup(group, {"a": scored("acc"), "b": scored("f1")}, 60).in_fork(None, None).caveat
    )
    assert "has no average" in ScoreGroup(group, {"b": scored("f1")}, 60).in_fork(None, None).caveat


def test_frozen_document_keeps_its_types_and_order():
    doc = {"z": [1, 1.0, "1", None, True], "when": datetime.datetime(2020, 1, 2, 3), "day": datetime.date(2020, 1, 2)}
    doc |= {"raw": b"\xff", "price": decimal.Decimal("1.50"), "pair": (1, {2: "two"}), "odd": {"$evalsweep": "set"}}
    assert repr(thaw(freeze(doc))) == repr(doc)


@pytest.mark.parametrize("name", ["perplexity", "median", "nanmean", "f1_score", "matthews_corrcoef"])
def test_vectorised_bootstrap_agrees_with_resampling_lm_evals_aggregation(name):
    import numpy as np
    from lm_eval.api import metrics

    from evalsweep.tasks.harness import stderr

    rng, aggregate = random.Random(0), getattr(metrics, name)
    if aggregate in stderr._OF_VALUES:
        items = [-rng.expovariate(1) for _ in range(100)]
        drawn = metrics._bootstrap_internal(aggregate, 10_000)((0, items))
        assert stderr.standard_error(name, aggregate, items) == pytest.approx(np.std(drawn), rel=0.05)
        return
    # scikit-learn is too slow to resample enough, so the formula is compared exactly, and the spread roughly.
    items = [(right, right if rng.random() < 0.7 else 1 - right) for right in rng.choices([0, 1], k=100)]
    confusion = np.array([[[items.count((right, guess)) for guess in (0, 1)] for right in (0, 1)]], dtype=float)
    assert stderr._OF_CONFUSION[aggregate](confusion, [0, 1])[0] == pytest.approx(aggregate(items))
    drawn = metrics._bootstrap_internal(aggregate, 500)((0, items))
    assert stderr.standard_error(name, aggregate, items) == pytest.approx(np.std(drawn), rel=0.1)


def test_docs_say_how_many_of_lm_evals_tasks_can_be_run():
    catalog, text = Catalog(), " ".join((ROOT / "docs" / "tasks.md").read_text().split())
    names = [name for name, entry in harness_index().items() if entry.kind == "task"]
    causes = Counter(catalog.why_refused(HARNESS + name) for name in names)
    kinds = {re.sub(r"^\S+ needs", "needs", cause) for cause in causes if cause}
    assert kinds == {"needs images or audio.", "beam search is not supported."}
    beams = causes["beam search is not supported."]
    assert f"{causes[None]:,} of lm-eval's {len(names):,} tasks" in text
    assert f"{len(names) - causes[None] - beams} need images or audio, and {beams} use beam search" in text
