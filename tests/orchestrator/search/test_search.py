"""Tests `race` and `bisect` as sweeps: on engines, across kills, and with what they leave in the store."""

import json
import signal

import pytest

from support import tiny
from support.races import scripted_run
from support.user import read_trace, scripted, values, wait_for

RISING = [0.2, 0.3, 0.4, 0.8, 0.5, 0.45]


def search(user, kind, *arguments, status=0):
    return json.loads(user.call(kind, *user.data, *arguments, "--json", status=status).stdout)


def states(verdict):
    return {row["name"]: row["state"] for row in verdict["checkpoints"]}


def test_race_finds_the_winner_scores_only_that_and_leaves_its_answers_to_a_later_run(user, model):
    sweep = [*scripted_run(user.folder, model, RISING, 600), "--engine-arg", "delay=0.001"]
    verdict = search(user, "race", *sweep)
    requests = verdict["requests"]
    assert (verdict["best"], verdict["tied"], verdict["guarantee"]) == ("math@3", [], "exact")
    assert requests["total"] == 7200 and 1200 <= requests["computed"] < 3600
    assert [row["dropped"] for row in verdict["checkpoints"]] == [True, True, True, False, True, True]
    (score,), winner = user.query("scores"), verdict["checkpoints"][3]
    assert (score["step"], score["n"]) == (3, 600) and winner["value"] == pytest.approx(score["value"])
    assert len(user.query("samples")) == 600

    (status,) = user.query("status")
    assert (status["state"], status["gaps"], status["verdict"]["best"]) == ("complete", [], "math@3")
    assert "math@3 is the best of 6 on quiz" in user.call("status").stdout
    again = user.call("race", *sweep)
    assert " ".join(again.stdout.split()).endswith("to within a margin of 0.005 and at an error rate of 5%.")

    computed = sum(run["requests"]["computed"] for run in user.query("status"))
    rest = user.run(*sweep)
    assert rest["requests"]["computed"] == 7200 - computed
    for row, score in zip(verdict["checkpoints"], rest["scores"], strict=True):
        assert row["low"] - 0.1 <= score["value"] <= row["high"] + 0.1
    free = search(user, "race", *sweep)
    assert (free["best"], free["requests"]["computed"], free["engines"]["starts"]) == ("math@3", 0, 0)


@pytest.mark.slow
@pytest.mark.ray
def test_killed_race_resumes_on_more_workers_with_the_same_verdict(user, model):
    trace = user.folder / "trace"
    sweep = [*scripted_run(user.folder, model, [0.5, 0.3, 0.7, 0.7, 0.6], 400), "--margin", 0.03]
    slow = ("--engine-arg", "delay=0.004", "--engine-arg", f"trace={trace}")
    driver = user.start("race", *sweep, *slow)
    wait_for(lambda: len(read_trace(trace)) > 500)
    driver.send_signal(signal.SIGKILL)
    driver.communicate()
    resumed = search(user, "race", *sweep, *slow, "--workers", 2)
    assert resumed["requests"]["reused"] > 0
    user.run(*sweep[:-2])
    from_all_answers = search(user, "race", *sweep)
    assert (resumed["sentence"], states(resumed)) == (from_all_answers["sentence"], states(from_all_answers))


def test_slow_loads_make_it_one_visit_for_each_checkpoint(user, model):
    sweep = scripted_run(user.folder, model, [0.5, 0.51, 0.5, 0.51], 200)
    verdict = search(user, "race", *sweep, "--no-swap", "--engine-arg", "load_delay=1")
    assert verdict["engines"] == {"starts": 4, "swaps": 0}
    failing = search(user, "race", *sweep, "--force", "--engine-arg", "load_delay=1", "--engine-arg", "no_swap=true")
    assert failing["engines"]["starts"] <= 5


def test_race_on_a_real_engine_has_the_full_sweeps_winner_on_a_group(user, model, engine):
    for step in (1, 2, 3):
        tiny.build_model(user.folder / "math" / f"step_{step}", seed=step)
    sweep = ("-c", "math", "-t", "exam", "--engine", engine)
    verdict = search(user, "race", *sweep, "--metric", "answer_bpb", "--margin", 0)
    (stored,) = user.query("scores", "-c", verdict["best"], "-t", "exam", "--metric", "answer_bpb")
    (winner,) = (row for row in verdict["checkpoints"] if row["state"] == "best")
    assert winner["value"] == pytest.approx(stored["value"]) and "error rate of about 5%" in verdict["sentence"]
    user.run(*sweep)
    assert user.query("best", "-t", "exam", "--metric", "answer_bpb")[0]["name"] == verdict["best"]


def test_race_on_a_suite_has_the_suites_score(user, model):
    tiny.training_run(model, user.folder / "math", (1, 2))
    user.run("-c", "math/step_1", "-t", "choose", *scripted())
    flags = ("--weight", "choose=3", "--filter", "write=number", "--scale", "--include-path", user.data[1])
    user.call("suite", "core", "-t", "judge,write,choose", *flags)
    verdict = search(user, "race", "-c", "math", "-t", "core", *scripted())
    (winner,) = (row for row in verdict["checkpoints"] if row["state"] == "best")
    assert winner["value"] == pytest.approx(user.query("scores", "-c", verdict["best"], "-t", "core")[0]["value"])


def test_repeats_of_a_question_are_one_sample(user, model):
    tiny.training_run(model, user.folder / "math", (1, 2))
    sampled = ("--repeats", 4, "--gen", "temperature=1", "--metric", "pass@2", "--filter", "number")
    verdict = search(user, "race", "-c", "math", "-t", "write", *sampled, *scripted())
    (winner,) = (row for row in verdict["checkpoints"] if row["state"] == "best")
    assert (verdict["samples"], winner["n"]) == (50, 50)
    scores = values(user.query("scores", "-c", verdict["best"]))
    assert winner["value"] == pytest.approx(scores["write", "pass@2", "number"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("race -t read", "read's word_perplexity is no mean over samples"),
        ("race -t predict --metric perplexity", "Use --metric with one of acc, answer_bpb."),
        ("race -t write --metric answer_bpb", "write has no metric answer_bpb"),
        ("race -t write --filter digits", "It has whole, number"),
        ("race -t choose --error-rate 5", "the error rate cannot be 5"),
        ("race -t choose --margin nan", "the margin cannot be nan"),
        ("race -t choose,read --metric acc --engine-arg max_model_len=8", "cannot take choose"),
        ("race -t choose --watch", "Leave out --watch"),
        ("bisect -t choose --good 3", "The nearest step is 2"),
        ("bisect -t choose --good 2 --bad 1", "must come before"),
        ("bisect -t choose --last 1", "needs two checkpoints"),
    ],
)
def test_question_without_an_answer_is_refused_before_any_request(user, model, words, cause):
    tiny.training_run(model, user.folder / "math", (1, 2))
    assert cause in user.call(*words.split(), "-c", "math", *user.data, *scripted(), status=2).stderr
    assert user.query("status") == []


def test_bisect_names_the_step_and_the_samples_that_broke(user, model):
    sweep = scripted_run(user.folder, model, [0.7] * 11 + [0.4] * 5, 600)
    verdict = search(user, "bisect", *sweep, "--engine-arg", "delay=0.001")
    assert (verdict["last_good"], verdict["first_bad"], verdict["finding"]) == ("math@10", "math@11", "drop")
    assert verdict["requests"]["computed"] < verdict["requests"]["total"] / 4
    sample = verdict["broken"][0]
    assert sample["marks"] == [1, 0] and [answer[:4] for answer in sample["answers"]] == ["#0 A", "#1 B"]
    text = " ".join(user.call("bisect", *sweep).stdout.split())
    assert f"Is it {sample['doc_id']}?" in text and "between math@10 and math@11" in text
    healthy = search(user, "bisect", *sweep, "--good", 2, "--bad", 9)
    assert (healthy["last_good"], healthy["first_bad"], healthy["finding"]) == (None, None, "none")


def test_checkpoints_that_diverged_leave_a_race_and_are_where_a_run_broke(user, model):
    sweep = scripted_run(user.folder, model, [0.3, 0.5, 0.8, None, None], 200)
    verdict = search(user, "race", *sweep, status=1)
    assert verdict["best"] == "math@2" and states(verdict)["math@4"] == "diverged"
    assert verdict["sentence"].startswith("Without math@4, math@3,")
    verdict = search(user, "bisect", *sweep, status=1)
    assert verdict["first_bad"] == "math@3" and "as the run diverged" in verdict["sentence"]


def test_picture_shows_each_interval_who_is_out_and_the_saving():
    from rich.console import Console

    from evalsweep.orchestrator.search.picture import Picture

    rows = [
        {"name": "[red]a@1", "n": 40, "value": 0.2, "low": 0.1, "high": 0.3, "dropped": True, "state": "worse"},
        {"name": "a@2", "n": 90, "value": 0.5, "low": 0.45, "high": 0.55, "dropped": False, "state": "running"},
    ]
    picture, console = (
        Picture(lambda: {"kind": "race", "share": 0.1, "samples": 400, "checkpoints": rows}),
        Console(width=80),
    )
    with console.capture() as captured:
        console.print(picture.draw())
    first, second, summary = captured.get().splitlines()
    assert first.startswith("[red]a@1 ─────●─────") and first.index("●") < second.index("●")
    assert summary == "1 of 2 out; 10% of a full sweep's requests computed, and 45% saved"
    assert [len(list(picture.news())) for _ in range(2)] == [1, 0]
