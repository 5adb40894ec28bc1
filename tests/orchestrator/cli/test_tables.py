"""Tests that tables say what their numbers are, and no more than is known."""

import re

import pytest

from evalsweep.orchestrator.history import excerpts
from support.past import marks, remember
from support.user import User, scripted


@pytest.fixture
def past(tmp_path):
    user = User(tmp_path, None)
    user.env["COLUMNS"] = "80"
    remember(user, "/runs/a_%&#{b}/step_1", {"sums": marks(0, 40), "maps": marks(30, 10)})
    remember(user, "/runs/a_%&#{b}/step_2", {"sums": marks(0, 40), "maps": marks(20, 20)})
    return user


def test_none_of_forty_has_an_interval_beside_its_standard_error(past):
    row = past.query("scores", "-t", "sums")[0]
    assert (row["stderr"], row["low"], row["high"]) == (0, 0, pytest.approx(0.0876, abs=1e-4))
    for words in (("scores",), ("scores", "--long"), ("scores", "--plot"), ("best",)):
        text = past.call(*words, "-t", "sums").stdout
        assert "[0.0000, 0.0876]" in text and not re.search(r"± ?0\.0000", text)


def test_flat_curve_is_not_drawn_below_0(past):
    labels = re.findall(r"^ *(-?[\d.]+)┤", past.call("scores", "-t", "sums", "--plot").stdout, re.MULTILINE)
    assert labels and all(0 <= float(label) < 0.1 for label in labels)


def test_wrecked_checkpoint_on_few_samples_is_not_called_tied(tmp_path):
    user = User(tmp_path, None)
    remember(user, "/runs/math/step_1", {"sums": marks(5, 3)})
    remember(user, "/runs/math/step_2", {"sums": marks(0, 8)})
    (line,) = (line for line in user.call("best").stdout.splitlines() if line.startswith("math@2"))
    assert "tied" not in line and re.search(r"-0\.9\d+ to -0\.08\d+ +likely worse", line)


def test_latex_has_each_columns_best_in_bold_and_names_as_text(past):
    remember(past, "/runs/a_%&#{b}/step_1", {"loss": [3, 5]}, higher_is_better={"loss": {"acc": False}})
    remember(past, "/runs/a_%&#{b}/step_2", {"loss": [1, 3]}, higher_is_better={"loss": {"acc": False}})
    lines = past.call("scores", "-t", "loss,maps", "--format", "latex").stdout.splitlines()
    assert (lines[0], lines[-1]) == (r"\begin{tabular}{lrr}", r"\end{tabular}")
    assert lines[4:6] == [
        r"a\_\%\&\#\{b\}@1 (imported hf) & 4.0000 $\pm$1.0000 & \textbf{0.7500} $\pm$0.0693 \\",
        r"a\_\%\&\#\{b\}@2 (imported hf) & \textbf{2.0000} $\pm$1.0000 & 0.5000 $\pm$0.0801 \\",
    ]


@pytest.mark.parametrize("command", ["scores", "samples", "changes", "noise", "export", "report", "compare 1 2"])
def test_misspelt_task_beside_a_right_one_is_named(past, command):
    assert "has the task mapz" in past.call(*command.split(), "-t", "sums,mapz").stderr


def test_shots_and_budget_tell_variants_apart(user, model):
    for step in (1, 2):
        tasks = [{"name": "write", "limit": 3, "gen": {"max_gen_toks": budget}} for budget in (4, 8)]
        tasks += [{"name": "choose", "limit": 3, "fewshot": shots} for shots in (0, 1)]
        user.run(user.write_sweep(checkpoints=[model], tasks=tasks), "--model", f"m{step}", *scripted())
    labels = {f"{shots}-shot, limit 3" for shots in (0, 1)} | {f"up to {n} tokens, limit 3" for n in (4, 8)}
    assert {row["label"] for row in user.query("compare", "m1", "m2")} == labels
    for words in (("scores", "--format", "md"), ("compare", "m1", "m2")):
        assert all(label in user.call(*words).stdout for label in labels)


def test_samples_show_a_log_likelihood_as_one_and_a_perplexity_as_one():
    assert excerpts.metrics({"metrics": {"perplexity": -10.38, "acc": 0}}) == "log-likelihood=-10.38 acc=0"
    sums = {"word_perplexity": [-6.0, 3], "bits_per_byte": [-6.0, 12]}
    assert excerpts.metrics({"metrics": sums}) == "word_perplexity=7.389 bits_per_byte=0.7213"


def test_status_fits_80_columns(capsys, monkeypatch):
    from evalsweep.orchestrator.cli import output, views
    from evalsweep.orchestrator.cli.options import Format

    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    run = {"id": 1234, "state": "interrupted", "workers": [], "gaps": [], "problems": ["a long cause " * 20]}
    run |= dict.fromkeys(("started_at", "updated_at"), "2026-01-01T00:00:00+00:00") | {"seconds": {"total": 400_000}}
    run |= {"requests": {"done": 56_000_000, "total": 56_168_000}, "spec": {"tasks": [{"name": "lambada_openai"}] * 4}}
    output.print_table(Format.table, views.runs([run]))
    assert max(len(re.sub(r"\x1b\[\dm", "", line)) for line in capsys.readouterr().out.splitlines()) <= 80
