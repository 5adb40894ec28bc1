"""Tests suites, and groups that are averaged from their stored tasks."""

import json
import math
import shutil

import numpy as np
import pytest
from scipy import stats

from evalsweep.orchestrator import Store
from support import tiny
from support.past import likelihoods, marks, remember, remember_choices
from support.user import DEFINITIONS, User, scripted

BEFORE = {"sums": marks(30, 70), "maps": marks(15, 5)}
AFTER = {"sums": marks(42, 58), "maps": [0, *marks(17, 2)]}


@pytest.fixture
def past(tmp_path):
    user = User(tmp_path, None)
    remember(user, "/runs/math/step_10", BEFORE)
    remember(user, "/runs/math/step_20", AFTER)
    remember(user, "/runs/math/step_30", {"sums": marks(90, 10)})
    user.call("suite", "core", "-t", "sums,maps", "--weight", "sums=3")
    return user


def test_suite_is_a_weighted_mean_and_a_checkpoint_without_a_member_has_none(past):
    done = past.call("scores", "-t", "core", "--format", "json")
    first, _ = json.loads(done.stdout)
    stderr = math.hypot(0.75 * stats.sem(BEFORE["sums"]), 0.25 * stats.sem(BEFORE["maps"]))
    assert (first["value"], first["stderr"], first["n"]) == pytest.approx((0.75 * 0.3 + 0.25 * 0.75, stderr, 120))
    assert "core has no score for math@30, for want of maps" in done.stderr
    assert "for want of maps" in past.call("compare", "math@20", "math@30", "-t", "core", status=2).stderr
    assert "core" not in {row["task"] for row in past.query("scores")}


def test_suite_is_tested_on_its_members_paired_samples(past):
    (row,) = past.query("compare", "math@10", "math@20", "-t", "core")
    sums, maps = (np.subtract(AFTER[task], BEFORE[task]) for task in BEFORE)
    expected = stats.ttest_ind(0.75 * sums, -0.25 * maps, equal_var=False)
    assert (row["p"], row["difference"]) == pytest.approx((expected.pvalue, row["value_b"] - row["value_a"]))
    assert (row["paired"], row["fixed"], row["broke"], row["verdict"]) == (True, 15, 1, "better")


def test_suites_name_works_in_every_query(past):
    assert [row["step"] for row in past.query("best", "-t", "core")] == [20, 10]
    assert [row["task"] for row in past.query("changes", "-t", "core")] == ["core"]
    assert [row["checkpoints"] for row in past.query("noise", "-t", "core")] == [2]
    assert len(past.query("samples", "-c", "math@10", "-t", "core")) == 120
    assert len(past.query("samples", "--flipped", "-c", "math@10", "-c", "math@20", "-t", "core")) == 32
    assert past.query("sql", "SELECT count(*) AS n FROM scores WHERE task = 'core'") == [{"n": 2}]
    assert past.call("export", "-t", "core").stdout.count(",core,") == 2
    assert "core: score" in past.call("scores", "-t", "core", "--plot").stdout


def test_suite_outlives_the_database_and_goes_with_a_merged_store(past):
    expected = [row["value"] for row in past.query("scores", "-t", "core")]
    past.call("import", past.store, "--store", "merged")
    for file in past.store.glob("results.db*"):
        file.unlink()
    past.call("doctor", "--rebuild")
    for store in (past.store, past.folder / "merged"):
        assert [row["value"] for row in past.query("scores", "-t", "core", "--store", store)] == expected
    past.call("suite", "core", "--delete")
    assert past.query("suite") == past.query("scores", "-t", "core") == []


def test_scaled_suite_counts_from_chance_and_a_member_may_have_its_own_metric(past):
    remember_choices(past, "/runs/math/step_10", {"pick": likelihoods(2)})
    past.call("suite", "fair", "-t", "pick,sums", "--scale", "--metric", "pick=answer_prob", "--chance", "sums=0.1")
    (share,) = Store(past.store).scores(task="pick", metric="answer_prob")["value"].to_pylist()
    (row,) = past.query("scores", "-t", "fair")
    assert row["value"] == pytest.approx(((share - 0.25) / 0.75 + (0.3 - 0.1) / 0.9) / 2)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("new -t sums,mapz", "unknown task 'mapz'"),
        ("sums -t sums,maps", "sums is a task's name"),
        ("hellaswag -t sums,maps", "hellaswag is a task's name"),
        ("new -t pick --metric answer_bpb --scale --chance 0.5", "no share from 0 to 1"),
        ("../new -t sums", "cannot be named"),
        ("new -t core,sums", "core is a suite"),
        ("new -t sums --weight sums=-1", "cannot be '-1'"),
        ("new -t sums --weight maps=2", "not in the suite"),
        ("new -t sums --metric f1", "sums has no score by f1"),
        ("new -t sums,pick --metric pick=answer_bpb", "less is better"),
        ("new -t mmlu,mmlu_anatomy", "would count twice"),
    ],
)
def test_faulty_suite_is_refused_and_not_kept(past, words, cause):
    remember_choices(past, "/runs/math/step_10", {"pick": likelihoods(2)})
    assert cause in past.call("suite", *words.split(), status=2).stderr
    assert {row["suite"] for row in past.query("suite")} == {"core"}


def test_group_is_averaged_later_as_its_run_would_have_and_hides_no_cell(user, model):
    old, new = tiny.training_run(model, user.folder / "math", (1, 2))
    tasks = ["choose", "either", {"name": "judge", "fewshot": 1}]
    user.run(user.write_sweep(checkpoints=["math"], tasks=tasks), *scripted())
    user.call("suite", "exam", "--include-path", DEFINITIONS)
    fields = ("step", "metric", "value", "stderr", "n")
    later = [tuple(row[name] for name in fields) for row in user.query("scores", "-t", "exam")]
    shutil.rmtree(old)
    stored = [row for row in user.run("-c", new, "-t", "exam", *scripted())["scores"] if row["task"] == "exam"]
    assert later[1:] == [pytest.approx(tuple(row[name] for name in fields)) for row in stored]
    assert [row["step"] for row in user.query("scores", "-t", "exam")] == [1, 2]
    assert user.query("compare", "math@1", "math@2", "-t", "exam")[0]["paired"]

    titles, _, _, newest = user.call("scores", "--format", "md").stdout.splitlines()[:4]
    assert "choose" in titles and "exam" in titles and "|  |" not in newest
    for flags in ((), ("-t", "exam")):
        assert "0 result(s) rescored" in user.call("rescore", "--include-path", DEFINITIONS, *flags).stderr


def test_lm_evals_group_is_averaged_by_its_name_alone(past):
    sizes = {"hendrycks_math_algebra": 20, "hendrycks_math_counting_and_prob": 10, "hendrycks_math_geometry": 10}
    sizes |= {f"hendrycks_math_{name}": 5 for name in ("intermediate_algebra", "num_theory", "prealgebra", "precalc")}
    tasks = {task: marks(2, size - 2) for task, size in sizes.items()}
    remember(past, "/runs/math/step_10", tasks, metric="exact_match")
    assert [row["value"] for row in past.query("scores", "-t", "hendrycks_math")] == [pytest.approx(14 / 60)]
