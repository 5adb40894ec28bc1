"""Tests the queries that look at whole runs: `compare --along`, `changes` and `noise`."""

import json

import numpy as np
import pytest
from scipy import stats

from evalsweep.orchestrator import InputError, Store
from evalsweep.orchestrator.history import along, inference
from evalsweep.orchestrator.history.marks import TaskMarks
from evalsweep.orchestrator.history.pairing import Contrast, MatchedSamples
from support.past import likelihoods, marks, remember, remember_choices, take, write_results
from support.user import User

A = {10: marks(40, 60), 20: marks(45, 55), 30: marks(50, 50), 40: marks(52, 48)}
B = {20: marks(55, 45), 30: marks(56, 44), 40: [0, *marks(64, 35)], 60: marks(70, 30)}


@pytest.fixture
def user(tmp_path):
    user = User(tmp_path, None)
    for model, curve in (("a", A), ("b", B)):
        for step, of_step in curve.items():
            remember(user, f"/runs/{model}/step_{step}", {"sums": of_step})
    return user


def test_runs_are_paired_where_both_have_a_checkpoint_and_get_one_verdict_over_the_documents(user):
    rows = user.query("compare", "a", "b", "--along", "step")
    assert [(row["step"], row["difference"]) for row in rows] == [(20, 0.1), (30, 0.06), (40, 0.12)]
    expected = stats.ttest_1samp(np.mean([np.subtract(B[step], A[step]) for step in (20, 30, 40)], axis=0), 0)
    overall = rows[0]["overall"]
    assert (overall["p"], overall["low"], overall["high"]) == pytest.approx(
        (expected.pvalue, *expected.confidence_interval())
    )
    assert (
        overall["verdict"] == "better" and "over all points" in user.call("compare", "a", "b", "--along", "step").stdout
    )
    assert Store(user.store).compare("a", "b", along="step")["step"].to_pylist() == [20, 30, 40]
    user.call("compare", "a", "b", "--along", "step", "--fail-on-regression")
    user.call("compare", "b", "a", "--along", "step", "--fail-on-regression", status=3)


def test_runs_with_unlike_batches_are_paired_by_tokens(user):
    assert "--tokens-per-step" in user.call("compare", "a", "b", "--along", "tokens", status=2).stderr
    user.call("model", "a", "--tokens-per-step", "2M")
    user.call("model", "b", "--tokens-per-step", "1_000_000")
    rows = user.query("compare", "a", "b", "--along", "tokens")
    assert [(row["a"][:4], row["b"][:4], row["tokens"]) for row in rows] == [
        (f"a@{step}", f"b@{2 * step}", step * 2_000_000) for step in (10, 20, 30)
    ]
    assert "at 80M tokens" in user.call("scores", "-m", "a", "--plot", "--x", "tokens").stdout
    assert user.query("scores", "-c", "a@10", "--tokens-per-step", "5")[0]["tokens"] == 50


@pytest.mark.parametrize(
    ("names", "settings", "cause"),
    [
        (("a", "c"), {"along": "step"}, "The models are a, b"),
        (("a",), {"along": "step", "against": "best"}, "takes two models"),
        (("a", "b"), {"along": "time"}, "no axis 'time'"),
        (("a", "b"), {"along": "step", "steps": "50:"}, "no such scores of a"),
    ],
)
def test_runs_that_cannot_be_compared_are_refused(user, names, settings, cause):
    with pytest.raises(InputError, match=cause):
        Store(user.store).compare(*names, **settings)


def test_verdict_keeps_its_error_rate_when_a_runs_checkpoints_are_alike():
    """Each run knows other documents, and keeps them. Neither is better, but every checkpoint errs the same way."""
    random, size, false_findings = np.random.default_rng(0), 150, []
    row, places = {"task": "sums"}, list(range(size))
    for _ in range(400):
        skills, contrasts = random.normal(0, 2, (2, size)), []
        for _ in range(8):
            a, b = (skills + random.normal(0, 0.5, skills.shape) > 0).astype(float)
            sides = [TaskMarks(row, places, places, one, np.ones(size), lambda mean: (mean, 1)) for one in (a, b)]
            match = MatchedSamples(*sides, places, places)
            contrasts.append(Contrast(a.mean(), b.mean(), inference.paired(a, b, 0.05), [match], "", [1]))
        naive = stats.ttest_1samp([contrast.difference.value for contrast in contrasts], 0).pvalue
        false_findings.append((along.overall(contrasts, 0.05).p < 0.05, naive < 0.05))
    ours, as_if_independent = np.mean(false_findings, axis=0)
    assert ours < 0.07 and as_if_independent > 0.4


def test_changes_are_those_that_survive_the_correction_for_all_looks(tmp_path):
    user = User(tmp_path, None)
    # The six flips at step 2 would be significant alone.
    for step, right in enumerate((50, 51, 57, 58, 30, 60, 61)):
        remember(user, f"/runs/a/step_{step}", {"sums": marks(right, 100 - right)})
    assert user.query("compare", "a@1", "a@2")[0]["verdict"] == "better"
    done = user.call("changes", "-m", "a", "--format", "json")
    rows = json.loads(done.stdout)
    assert [(row["a"][:3], row["b"][:3], row["verdict"]) for row in rows] == [
        ("a@3", "a@4", "worse"),
        ("a@4", "a@5", "better"),
    ]
    assert rows[1]["p_holm"] == pytest.approx(6 * rows[1]["p"]) and "among 6 pair(s)" in done.stderr
    assert rows[0].keys() == user.query("compare", "a@1", "a@2")[0].keys()
    assert Store(user.store).changes(model="a", steps=":3").num_rows == 0


def test_noise_tells_a_task_that_is_learnt_from_one_at_chance(tmp_path):
    user = User(tmp_path, None)
    for step in range(7):
        guesses = np.random.default_rng(step).normal(-12, 2, (120, 4))
        remember_choices(user, f"/runs/a/step_{step}", {"easy": likelihoods(step * 0.6, seed=step), "hard": guesses})
    rows = {(row["task"], row["metric"]): row for row in Store(user.store).noise(model="a").to_pylist()}
    assert [rows["easy", metric]["verdict"] for metric in ("acc", "answer_bpb")] == ["improving"] * 2
    assert (rows["hard", "acc"]["verdict"], rows["hard", "acc"]["chance"]) == ("at chance", 0.25)
    shares = Store(user.store).scores(task="easy")["value"].to_pylist()
    above = [stats.binomtest(round(share * 120), 120, 0.25, "greater").pvalue < 0.05 for share in shares]
    assert rows["easy", "acc"]["above_chance_since"] == above.index(True) > 0
    summary = user.call("noise", "-m", "a").stderr
    assert "Worth evaluating: easy" in summary and "over these steps: hard" in summary


@pytest.mark.parametrize(
    ("rights", "verdict"),
    [([0] * 9 + [10, 30, 60], "improving"), ([75] * 5 + [0], "worsening"), ([10, 40, 70, 85, 70, 40, 12], "worsening")],
)
def test_noise_sees_a_late_start_a_collapse_and_a_hump(tmp_path, rights, verdict):
    user = User(tmp_path, None)
    for step, right in enumerate(rights):
        remember(user, f"/runs/a/step_{step}", {"sums": marks(right, 100 - right)})
    assert Store(user.store).noise()["verdict"].to_pylist() == [verdict]


def test_run_that_ends_behind_fails_the_gate_however_long_it_was_ahead(user):
    remember(user, "/runs/a/step_60", {"sums": marks(85, 15)})
    done = user.call("compare", "a", "b", "--along", "step", "--fail-on-regression", status=3)
    assert "mixed" in done.stdout


def test_runs_without_samples_have_a_verdict_though_both_began_at_0(tmp_path):
    user = User(tmp_path, None)
    for model, rights in (("a", (0, 60, 70)), ("b", (0, 20, 30))):
        for step, right in enumerate(rights):
            file = write_results(tmp_path / "past", f"/runs/{model}/step_{step}", {"sums": marks(right, 100 - right)})
            next(file.parent.glob("samples_*")).unlink()
            take(user, file)
    assert user.query("compare", "a", "b", "--along", "step")[0]["overall"]["verdict"] == "worse"
