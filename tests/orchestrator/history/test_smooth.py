"""Tests the smooth metrics, and scores that are split by a field of their documents."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats

from evalsweep.orchestrator import InputError, Store
from support.past import CHOICES, likelihoods, marks, remember, remember_choices
from support.user import User, scripted, values

BEFORE, AFTER = likelihoods(0.5), likelihoods(0.55, seed=1)


def expected_marks(rows, right, texts):
    rows = [np.array(row) for row in rows]
    return {
        "answer_bpb": [-row[n] / math.log(2) / len(text[n].encode()) for row, n, text in zip(rows, right, texts)],  # noqa: B905
        "answer_prob": [special.softmax(row)[n] for row, n in zip(rows, right, strict=True)],
        "answer_margin": [row[n] - np.delete(row, n).max() for row, n in zip(rows, right, strict=True)],
    }


def marks_of(rows):
    return expected_marks(rows, np.arange(len(rows)) % 4, [CHOICES] * len(rows))


def marks_from_samples(user, checkpoint, task):
    samples = user.query("samples", "-c", checkpoint, "-t", task)
    texts = [[request["continuation"] for request in sample["requests"]] for sample in samples]
    right = [sample["doc"]["right"] % len(sample["responses"]) for sample in samples]
    return expected_marks([sample["responses"] for sample in samples], right, texts)


@pytest.fixture
def past(tmp_path):
    user = User(tmp_path, None)
    remember_choices(user, "/runs/math/step_10", {"pick": BEFORE})
    remember_choices(user, "/runs/math/step_20", {"pick": AFTER})
    return user


def test_each_metric_is_the_mean_of_its_definition_with_a_standard_error(past):
    for _ in ("worked out", "remembered"):
        rows = Store(past.store).scores(checkpoint="math@10", metric="answer_*").to_pylist()
        assert {row["metric"]: (row["value"], row["stderr"], row["higher_is_better"]) for row in rows} == {
            name: (pytest.approx(np.mean(one)), pytest.approx(stats.sem(one)), name != "answer_bpb")
            for name, one in marks_of(BEFORE).items()
        }


def test_they_appear_only_where_they_are_named(past):
    assert Store(past.store).scores(metric="answer_bpb").num_rows == 2
    for filters in ({}, {"metric": "*"}, {"metric": "a*"}):
        assert set(Store(past.store).scores(**filters)["metric"].to_pylist()) == {"acc"}
    assert past.query("sql", "SELECT DISTINCT metric FROM scores") == [{"metric": "acc"}]
    assert len(past.query("sql", "SELECT value FROM scores WHERE metric = 'answer_bpb'")) == 2


def test_comparison_by_one_is_a_paired_t_test_and_best_follows_its_direction(past):
    (row,) = Store(past.store).compare("math@10", "math@20", metric="answer_bpb").to_pylist()
    expected = stats.ttest_rel(marks_of(AFTER)["answer_bpb"], marks_of(BEFORE)["answer_bpb"])
    assert (row["p"], row["verdict"], row["fixed"]) == (pytest.approx(expected.pvalue), "better", None)
    assert Store(past.store).best(metric="answer_bpb")["name"][0].as_py().startswith("math@20")


def test_comparison_that_is_unclear_on_accuracy_says_what_is_clear(past):
    done = past.call("compare", "math@10", "math@20")
    assert "unclear" in done.stdout and "on pick it is better by answer_bpb" in done.stderr
    assert "answer_bpb" not in past.call("compare", "math@10", "math@10").stderr


def test_task_without_choices_is_named_and_gets_no_number(past):
    remember(past, "/runs/math/step_10", {"sums": marks(3, 3)})
    done = past.call("scores", "--metric", "answer_bpb", "--format", "json")
    assert {row["task"] for row in json.loads(done.stdout)} == {"pick"} and "these lack: sums" in done.stderr


def test_real_results_have_them_whether_choices_differ_in_their_ends_or_their_prompts(returning):
    found = values(returning.query("scores", "-c", "math@20", "--metric", "answer_*"))
    tasks = {task: marks_from_samples(returning, "math@20", task) for task in ("choose", "either")}
    for metric in tasks["choose"]:
        means = {task: np.mean(of_task[metric]) for task, of_task in tasks.items()}
        assert {task: found[task, metric, "none"] for task in tasks} == pytest.approx(means)
        assert found["exam::paper", metric, "none"] == pytest.approx(np.mean(list(means.values())))
    (row,) = returning.query("compare", "math@20", "math@100", "-t", "exam", "--metric", "answer_margin")
    assert row["paired"] and row["n"] == 150


def test_released_store_has_them_without_its_checkpoints(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[2] / "release" / "0.1.zip", tmp_path)
    shutil.rmtree(tmp_path / "run")
    user = User(tmp_path, None)
    (row,) = user.query("scores", "-c", "run@1", "-t", "choose", "--metric", "answer_bpb")
    assert row["value"] == pytest.approx(np.mean(marks_from_samples(user, "run@1", "choose")["answer_bpb"]))


def test_score_is_split_by_a_field_also_a_nested_one(past):
    store, bits = Store(past.store), np.array(marks_of(BEFORE)["answer_bpb"])
    rows = store.scores(checkpoint="math@10", metric="answer_bpb", by="level").to_pylist()
    assert [(row["category"], row["value"], row["stderr"], row["n"]) for row in rows] == [
        (str(level), pytest.approx(bits[level::3].mean()), pytest.approx(stats.sem(bits[level::3])), 40)
        for level in range(3)
    ]
    assert store.scores(checkpoint="math@10", by="meta.half")["category"].to_pylist() == ["high", "low"]
    assert "pick (high, acc)" in past.call("scores", "--by", "meta.half", "--format", "md").stdout
    with pytest.raises(InputError, match=r"no field 'topic'.\nThey have level, meta, n"):
        store.scores(by="topic")


def test_files_further_columns_split_its_score_and_move_no_key(user, model):
    def sweep(topics):
        lines = [f"{n}+1?,{n},{n + 1},B" + (f",{topics[n % 2]}" if topics else "") for n in range(6)]
        (user.folder / "quiz.csv").write_text("\n".join(["question,A,B,answer" + ",Topic" * bool(topics), *lines]))
        return user.run("-c", model, "-t", "quiz.csv", *scripted())

    first = sweep(None)
    for topics in (("even", "odd"), ("=1+1", "odd")):
        again = sweep(topics)
        assert (again["requests"]["computed"], again["scores"]) == (0, first["scores"])
        right = [row["metrics"]["acc"] for row in user.query("samples")]
        expected = {topic: pytest.approx(np.mean(right[place::2])) for place, topic in enumerate(topics)}
        assert {row["category"]: row["value"] for row in user.query("scores", "--by", "topic")} == expected
    query = (
        "SELECT json_extract(doc, '$.Topic') AS topic, avg(score) AS acc FROM samples WHERE task = 'quiz' GROUP BY 1"
    )
    assert {row["topic"]: row["acc"] for row in user.query("sql", query)} == expected
    assert "'=1+1" in user.call("scores", "--by", "Topic", "--format", "csv").stdout
