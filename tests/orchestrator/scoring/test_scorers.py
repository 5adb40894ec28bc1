"""A scorer gives no stale or undefined score, and one that cannot be loaded costs no work."""

import contextlib
import json
import os
import sqlite3

import pytest

from support import tiny
from support.past import marks, remember
from support.user import scripted

TASK = """task: {name}
dataset_path: tests/sums
test_split: test
doc_to_text: "{{{{a}}}} + {{{{b}}}} ="
doc_to_target: "{{{{a + b}}}}"
"""
SCORED = (
    "process_results: !function scorer.mark\nmetric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]"
)
GROUP = "group: both\ntask: [mine, choose]\naggregate_metric_list: [{metric: acc}]"


@pytest.fixture
def define(user, model):
    """Writes the task `mine` with this scorer, and returns the arguments that sweep two checkpoints on it."""

    def define(body, rest=SCORED):
        (user.folder / "defs").mkdir(exist_ok=True)
        (user.folder / "defs" / "mine.yaml").write_text(TASK.format(name="mine") + rest)
        (user.folder / "defs" / "both.yaml").write_text(GROUP)
        lines = "".join(f"    {line}\n" for line in body.split("\n"))
        head = "import sys\nfrom pathlib import Path\nHERE = Path(__file__).parent\n"
        (user.folder / "defs" / "scorer.py").write_text(f"{head}def mark(doc, results):\n{lines}")
        return ["-c", "run", "--include-path", "defs", "--limit", 10, *scripted(), "-t"]

    tiny.training_run(model, user.folder / "run", (1, 2))
    return define


def of_task(rows, task, field):
    return {row[field] for row in rows if row["task"] == task and row["metric"] == "acc"}


@pytest.mark.parametrize(
    ("file", "body"),
    [
        ("defs/weight.txt", "return {'acc': float((HERE / 'weight.txt').read_text()[-4:])}"),
        ("elsewhere/weight.txt", "return {'acc': float(open('elsewhere/weight.txt').read()[-4:])}"),
        ("defs/lib/rules.py", "sys.path.append(str(HERE))\nfrom lib.rules import X\nreturn {'acc': X}"),
        (
            "defs/w.txt",
            "import subprocess\nreturn {'acc': float(subprocess.check_output('cat w.txt', shell=True, cwd=HERE)[-4:])}",
        ),
        (
            "defs/w.txt",
            "import multiprocessing\nwith multiprocessing.Pool(1) as pool:\n"
            "    return {'acc': float(pool.apply(Path.read_text, [HERE / 'w.txt'])[-4:])}",
        ),
    ],
    ids=["beside it", "in the working folder", "imported", "through a shell", "in a child process"],
)
def test_editing_what_scoring_reads_rescores_that_task_alone(user, define, file, body):
    arguments = [*define(body), "both"]
    (path := user.folder / file).parent.mkdir(exist_ok=True)
    path.write_text("X = 0.25")
    first = user.run(*arguments)["scores"]
    assert user.run(*arguments)["scores"] == first and len(user.query("scores", "--all")) == len(first)
    before = path.stat()
    path.write_text("X = 0.75")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    second = user.run(*arguments)
    assert second["requests"]["computed"] == 0
    assert (of_task(first, "mine", "value"), of_task(second["scores"], "mine", "value")) == ({0.25}, {0.75})
    for task, moves in (("mine", True), ("both", True), ("choose", False)):
        old, new = (of_task(rows, task, "variant") for rows in (first, second["scores"]))
        assert len(old) == len(new) == 1 and (old != new) == moves
    path.write_text("X = 0.50")
    rescored = user.query("rescore", *user.data[:2], "--include-path", "defs", "-t", "both")
    assert of_task(rescored, "mine", "value") == {0.5}
    count = len(user.query("scores", "--all"))
    assert of_task(user.run(*arguments)["scores"], "both", "task_hash") == of_task(rescored, "both", "task_hash")
    assert len(user.query("scores", "--all")) == count


@pytest.mark.parametrize(
    "body",
    [
        "try:\n    return {'acc': float((HERE / 'weight.txt').read_text())}\nexcept OSError:\n    return {'acc': 0}",
        "return {'acc': float((HERE / 'weight.txt').exists())}",
        "return {'acc': len(list(HERE.glob('*.txt')))}",
    ],
    ids=["opened", "looked for", "listed"],
)
def test_result_that_was_stored_without_watching_is_checked_and_a_file_that_appears_counts(user, define, body):
    arguments = [*define(f"(HERE / 'log').open('a').write('x')\n(HERE / 'log').read_text()\n{body}"), "mine"]
    first = user.run(*arguments)["scores"]
    with contextlib.closing(sqlite3.connect(user.store / "results.db")) as database, database:
        database.execute("DELETE FROM memos")  # Version 0.1 has none of these.
    assert of_task(user.run(*arguments)["scores"], "mine", "task_hash") == of_task(first, "mine", "task_hash")
    (user.folder / "defs" / "weight.txt").write_text("1")
    assert of_task(user.run(*arguments)["scores"], "mine", "value") == {1}


@pytest.mark.parametrize("value", ["float('nan')", "float('inf')", "None"])
def test_sample_without_a_finite_mark_is_named_and_no_gate_passes(user, define, mirror, value):
    odd = json.loads((mirror / "tests/sums/default/test.jsonl").read_text().splitlines()[3])
    arguments = [*define(f"return {{'acc': {value} if doc == {odd} else 1.0}}"), "mine,choose"]
    outcome = user.run(*arguments, status=1)
    assert "sample 3 has the acc" in outcome["problems"][0] and {row["task"] for row in outcome["scores"]} == {"choose"}
    gate = ("compare", "run@1", "run@2", "--fail-on-regression", "--margin", 1)
    assert "left results missing" in user.call(*gate, status=1).stderr
    user.call(*gate, "-t", "choose")


def test_gate_does_not_pass_on_the_scores_of_weights_that_were_replaced(user, define):
    arguments = [*define("return {'acc': 1.0}"), "choose"]
    user.run(*arguments)
    gate = ("compare", "run@1", "run@2", "--fail-on-regression", "--margin", 1, "-t", "choose")
    user.run(*define("return {'acc': None}"), "mine", status=1)
    user.call(*gate)
    tiny.change_weight(user.folder / "run" / "step_2", 99)
    user.run(*arguments, "--engine-arg", "nan_on=What", status=1)
    assert "files that it no longer has" in user.call(*gate, status=1).stderr
    user.run(*define("return {'acc': 1.0}"), "mine")
    assert "files that it no longer has" in user.call(*gate, status=1).stderr
    user.run(*arguments)
    user.call(*gate)


def test_aggregation_that_skips_nan_on_purpose_still_scores(user, define):
    arguments = define("return {'acc': float('nan') if doc['a'] % 2 else 1.0}", SCORED.replace("mean", "nanmean"))
    assert of_task(user.run(*arguments, "mine")["scores"], "mine", "value") == {1}


@pytest.mark.parametrize("undefined", [(1,), (2,), (1, 2)])
def test_gate_does_not_pass_on_a_stored_score_that_is_undefined(user, undefined):
    for step in (1, 2):
        entry = {"acc,none": float("nan") if step in undefined else 0.5, "f1,none": 0.5}
        remember(user, f"run/step_{step}", {"fine": marks(5, 5)}, results={"fine": {"acc,none": 0.5}, "odd": entry})
    assert "odd could not be tested" in user.call("compare", "run@1", "run@2", "--fail-on-regression", status=1).stderr


@pytest.mark.parametrize(
    ("body", "rest", "cause"),
    [
        (
            "pass",
            "metric_list: [{metric: bertscor, aggregation: mean, higher_is_better: true}]",
            "metric bertscor cannot",
        ),
        ("pass", "metric_list: [{metric: exact_match, aggregation: avg}]", "no aggregation"),
        ("pass", "output_type: loglikelihood\nmetric_list: [{metric: bleu}]", "cannot have the metric bleu"),
        ("import absent_package\nreturn {}", SCORED, "imports absent_package"),
        ("import evaluate\nreturn evaluate.load('rouge').compute()", SCORED, "--trust-remote-code"),
    ],
)
def test_metric_or_scorer_that_cannot_be_loaded_is_refused_before_any_work(user, define, body, rest, cause):
    assert cause in user.refused(*define(body, rest), "mine")
    assert user.query("status") == []
