"""Tests `compare`, `best`, and the samples that flipped."""

import json
import math
import sqlite3

import numpy as np
import pytest
from scipy import stats

from evalsweep.orchestrator import InputError, Store
from support.past import marks, remember
from support.user import User

BEFORE = {"sums": marks(60, 40), "maps": marks(50, 50)}
# Of the sums, the first 20 break and the last 2 are fixed.
AFTER = {"sums": [0] * 20 + marks(40, 38) + [1] * 2, "maps": marks(52, 48)}


@pytest.fixture
def user(tmp_path):
    user = User(tmp_path, None)
    remember(user, "/runs/math/step_10", BEFORE)
    remember(user, "/runs/math/step_20", AFTER, order=-1)
    return user


def compared(user, *names, **settings):
    return {row["task"]: row for row in Store(user.store).compare(*names, **settings).to_pylist()}


def test_documents_are_paired_by_content_and_p_is_corrected_across_tasks(user):
    sums, maps = map(compared(user, "math@10", "math@20").get, ("sums", "maps"))
    assert (sums["paired"], sums["n"], sums["fixed"], sums["broke"], sums["verdict"]) == (True, 100, 2, 20, "worse")
    assert (sums["difference"], sums["p"]) == pytest.approx((-0.18, stats.binomtest(2, 22).pvalue))
    assert sums["p_holm"] == pytest.approx(2 * sums["p"]) and sums["low"] < -0.18 < sums["high"] < 0
    assert (maps["fixed"], maps["broke"], maps["verdict"]) == (2, 0, "unclear") and maps["detectable"] > 0.02


def test_gate_exits_3_only_for_a_significant_loss_beyond_the_margin(user):
    gate = ("compare", "math@20", "--against", "previous", "--fail-on-regression")
    failed = user.call(*gate, status=3)
    assert failed.stderr == "regression: sums.\n" and "2 fixed, 20 broke" in failed.stdout
    assert max(map(len, failed.stdout.splitlines())) <= 80
    user.call(*gate, "--margin", 0.18)
    user.call(*gate, "-t", "maps")
    user.call("compare", "math@20", "math@10", "--fail-on-regression")
    assert "absent could not be tested" in user.call(*gate, "-t", "maps,absent", status=1).stderr


@pytest.mark.parametrize("baseline", [("math@20", "math@30"), ("math@30", "--against", "previous")])
def test_gate_does_not_pass_a_checkpoint_that_lacks_a_task(user, baseline):
    remember(user, "/runs/math/step_30", {"sums": AFTER["sums"]})
    assert "maps could not be tested" in user.call("compare", *baseline, "--fail-on-regression", status=1).stderr
    user.call("compare", *baseline, "--fail-on-regression", "-t", "sums")


def test_gate_does_not_pass_unlike_variants(user):
    remember(user, "/runs/math/step_30", AFTER, **{"n-shot": {"sums": 5}})
    done = user.call("compare", "math@20", "math@30", "--fail-on-regression", status=1)
    assert "sums could not be tested" in done.stderr and "fewshot unset -> 5" in " ".join(done.stdout.split())


def test_every_engine_and_limit_of_the_candidate_is_compared(user):
    for step, step_marks in ((10, marks(80, 20)), (20, marks(20, 80))):
        remember(user, f"/runs/math/step_{step}", {"maps": step_marks}, config={"model": "vllm"})
    remember(
        user,
        "/runs/math/step_20",
        {"maps": marks(1, 29)},
        **{"n-samples": {"maps": {"original": 100, "effective": 30}}},
    )
    rows = user.query("compare", "math@10", "math@20", "-t", "maps")
    assert sorted((row["n"], row["fixed"], row["broke"]) for row in rows) == [(30, 0, 29), (100, 0, 60), (100, 2, 0)]


def test_member_is_compared_if_it_is_named_or_lacks_its_groups_metric(user):
    entries = {task: {f"{metric},none": 0.5} for task, metric in (("all", "acc"), ("one", "acc"), ("odd", "mcc"))}
    for step in (1, 2):
        remember(user, f"/runs/glue/step_{step}", {}, results=entries, group_subtasks={"all": ["one", "odd"]})
    assert compared(user, "glue@1", "glue@2").keys() == {"all", "odd"}
    assert compared(user, "glue@1", "glue@2", task=["all", "one"]).keys() == {"all", "one"}


@pytest.mark.parametrize("first", [0, 1000])
def test_large_rise_of_a_perplexity_is_significant(user, first):
    logs = np.random.default_rng(0).normal(-3, 3, (2, 100)) * [[1], [1.5]] - [[0], [5]]
    for step, logprobs in enumerate(logs):
        value = math.exp(-logprobs.mean())
        entry = {"read": {"perplexity,none": value, "perplexity_stderr,none": value * logprobs.std() / 10}}
        remember(
            user,
            f"/runs/text/step_{step}",
            {"read": list(logprobs)},
            metric="perplexity",
            results=entry,
            first=first * step,
        )
    row = compared(user, "text@0", "text@1")["read"]
    assert row["regression"] and 0 < row["low"] < row["difference"] < row["high"] and row["paired"] == (not first)
    assert first or row["p"] == pytest.approx(stats.ttest_rel(*logs).pvalue)


def test_task_that_one_checkpoint_has_does_not_make_it_the_best(user):
    remember(user, "/runs/math/step_20", {"rare": marks(1, 1)})
    with pytest.warns(UserWarning, match="few checkpoints have them: rare"):
        assert Store(user.store).best()["step"].to_pylist() == [10, 20]


def test_rise_of_a_metric_that_should_fall_is_the_regression(user):
    for step, losses in ((1, [1, 2, 3, 4, 5]), (2, [2, 3.1, 4, 5.2, 6])):
        remember(user, f"/runs/text/step_{step}", {"read": losses}, metric="brier_score")
    assert compared(user, "text@1", "text@2")["read"]["regression"]
    assert Store(user.store).best(model="text")["name"].to_pylist() == ["text@1 (imported hf)", "text@2 (imported hf)"]


def test_other_documents_are_unpaired_and_a_limited_run_is_paired_on_its_own(user):
    remember(user, "/runs/other", {"sums": marks(30, 70)}, first=50)
    remember(user, "/runs/few", {"sums": marks(5, 5)})
    other, few = (compared(user, "math@10", name)["sums"] for name in ("other", "few"))
    assert (other["paired"], other["fixed"], other["test"]) == (False, None, "z")
    assert "unpaired: the documents differ" in other["notes"]
    assert (few["paired"], few["n"], few["value_a"], few["broke"]) == (True, 10, 1, 5)


def test_against_best_finds_a_baseline_for_each_task(user):
    remember(user, "/runs/math/step_30", BEFORE)
    rows = compared(user, "math@30", against="best")
    assert [rows[task]["a"].split()[0] for task in ("sums", "maps")] == ["math@10", "math@20"]


def test_best_names_those_that_cannot_be_told_from_it(user):
    remember(user, "/runs/math/step_30", {"sums": marks(62, 38), "maps": marks(50, 50)})
    remember(user, "/runs/math/step_40", {"sums": marks(99, 1)})
    done = user.call("best", "--format", "json")
    rows = [(row["step"], row["value"], row["tied"]) for row in json.loads(done.stdout)]
    assert rows == [(30, 0.56, True), (10, 0.55, True), (20, pytest.approx(0.47), False)]
    assert "lack some of the tasks: math@40" in done.stderr
    assert [row["tied"] for row in user.query("best", "-t", "sums")] == [True, False, False, False]


def test_samples_are_filtered_to_the_wrong_and_the_flipped(user):
    store = Store(user.store)
    assert store.samples(checkpoint="math@10", task="sums", wrong=True)["doc_id"].to_pylist() == list(range(60, 100))
    rows = user.query("samples", "--flipped", "-c", "math@10", "-c", "math@20", "-t", "sums")
    assert [(row["step"], row["prompt"], row["flip"]) for row in (*rows[:2], rows[-1])] == [
        (10, "Question 0?", "broke"),
        (20, "Question 0?", "broke"),
        (20, "Question 99?", "fixed"),
    ]
    assert store.samples(checkpoint=["math@10", "math@20"], flipped=True, wrong=True).num_rows == 40


@pytest.mark.parametrize(
    ("names", "settings", "expected"),
    [
        (["math", "math@20"], {}, "could be any of"),
        (["math@10", "math@99"], {}, "math@99 has no such scores"),
        (["math@10"], {}, "takes two checkpoints"),
        (["math@10"], {"against": "previous"}, "no task in common with an earlier"),
        (["math@10", "math@20"], {"alpha": 2}, "alpha cannot be 2"),
        (["math@10", "math@20"], {"since": "last week"}, "since cannot be"),
    ],
)
def test_bad_comparison_is_explained(user, names, settings, expected):
    with pytest.raises(InputError, match=expected):
        compared(user, *names, **settings)


def test_real_sweeps_group_is_paired_over_its_members_samples(finished):
    rows = compared(finished[2], "math@20", "math@100")
    scores = {(row["task"], row["step"]): row["value"] for row in finished[1]["scores"] if row["main"]}
    assert rows.keys() == {"exam", "write"} and all(row["paired"] for row in rows.values())
    assert rows["exam"]["difference"] == pytest.approx(scores["exam", 100] - scores["exam", 20])
    assert (rows["exam"]["fixed"] - rows["exam"]["broke"]) / 150 == pytest.approx(rows["exam"]["difference"])
    capped = next(row["capped"] for row in finished[1]["scores"] if (row["task"], row["step"]) == ("write", 20))
    assert 0 < Store(finished[2].store).samples(checkpoint="math@20", filter="whole", cut=True).num_rows == capped


def test_other_gpus_and_engine_versions_are_pointed_out(returning):
    with sqlite3.connect(returning.store / "results.db") as database:
        node = {"hardware": {"gpus": ["H100"]}, "versions": {"transformers": "9.0"}}
        columns = ", ".join(row[1] for row in database.execute("PRAGMA table_info(runs)") if row[1] != "id")
        run = database.execute(f"INSERT INTO runs ({columns}) SELECT {columns} FROM runs").lastrowid
        database.execute("UPDATE runs SET nodes = ? WHERE id = ?", (json.dumps({"far": node}), run))
        later = "SELECT fingerprint FROM results WHERE step = 100"
        for table in ("sealed", "results"):
            database.execute(f"UPDATE {table} SET run_id = ? WHERE fingerprint IN ({later})", (run,))
    notices = returning.call("compare", "math@20", "math@100").stderr
    assert "the GPUs differ: none and H100" in notices and "transformers differ: 5." in notices
