"""Nothing that is imported is hidden or merged without a word, and lighteval's details can be compared."""

import itertools
import json
import re
import statistics

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.past import marks, write_results
from support.user import User

_hours = itertools.count()


@pytest.fixture
def newcomer(tmp_path):
    return User(tmp_path, None)


def write_lighteval(output, name, right, form=None):
    """Lays out a results file as lighteval 0.13 does, and with a `form` its details."""
    date = f"2025-01-20T10-00-00.{next(_hours):06}"
    scores = {"em": statistics.fmean(right), "em_stderr": 0.1}
    content = {"config_general": {"model_name": name}, "results": {"sums|0": scores, "all": scores}}
    content["config_tasks"] = {"sums|0": {"name": "sums", "original_num_docs": -1, "effective_num_docs": -1}}
    (path := output / "results" / name.strip("/") / f"results_{date}.json").parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    if form:
        (details := output / "details" / name.strip("/") / date).mkdir(parents=True)
        rows = [form(number, mark) for number, mark in enumerate(right)]
        pq.write_table(pa.Table.from_pylist(rows[:: 1 if right[0] else -1]), details / f"details_sums|0_{date}.parquet")
    return path


def written(number, mark):
    doc = {"query": f"{number} + 1?", "choices": [str(number + 1)], "gold_index": 0, "id": str(number)}
    response = {"input": [{"role": "user", "content": doc["query"]}], "text": [str(number + mark)], "logprobs": []}
    return {"doc": doc, "metric": {"em": mark}, "model_response": response}


def chosen(number, mark):
    doc = {"query": f"{number} + 1?", "choices": [" yes", " no"], "gold_index": [0]}
    return {"doc": doc, "metric": {"em": mark}, "model_response": {"text": [], "logprobs": [mark - 2.0, -1.5]}}


def early(number, mark):
    row = {"example": f"{number} + 1?", "full_prompt": f"Q: {number} + 1?", "predictions": [str(number + mark)]}
    return row | {"gold": [str(number + 1)], "gold_index": [], "choices": [], "metrics": {"em": mark}}


def earliest(number, mark):
    return {name: str(value) for name, value in early(number, mark).items()}


def points(user):
    return [(row["model"], row["step"] or row["checkpoint"], row["value"]) for row in user.query("scores", "--all")]


@pytest.mark.parametrize(
    ("folder", "arguments", "model"),
    [
        ("out", "pretrained=/x/run/step{}-unsharded", "run"),
        ("out", "pretrained=/x/run/llama-step{}", "run"),
        ("out", "pretrained=/x/run/checkpoint-{}/hf_export", "run"),
        ("out", "pretrained=org/name,revision=step{}-tokens4B", "org/name"),
        ("out", "pretrained=org/name,subfolder=checkpoint-{}", "org/name"),
        ("out", "pretrained=org/name,subfolder=hf,revision=step{}", "org/name"),
        ("out/2026-01-{0}/step_{0}", "pretrained=org/name", "org/name"),
        ("out", "pretrained=/x/run,subfolder=checkpoint-{}", "run"),
        ("out", "pretrained=org/base,peft=/x/run/checkpoint-{}", "run"),
        ("out", "load=/x/run,ckpt_step={}", "run"),
        ("out/step_{}/org__name", "pretrained=org/name", "org/name"),
        ("out/{}", "pretrained=/tmp/merged", "merged"),
    ],
)
def test_step_is_taken_from_wherever_the_other_tool_put_it(newcomer, folder, arguments, model):
    for step in (100, 20):
        config = {"model_args": arguments.format(step)}
        write_results(newcomer.folder / folder.format(step), "", {"sums": marks(step, 200 - step)}, config=config)
    newcomer.call("import", "out")
    assert points(newcomer) == [(model, 20, 0.1), (model, 100, 0.5)]
    assert len({(row["engine_key"], row["variant"]) for row in newcomer.query("scores")}) == 1


def test_files_that_name_one_model_are_told_apart_and_the_suggested_pattern_makes_curves(newcomer):
    for name, right in {"Exp1_100": 1, "Exp1_20": 1, "Exp2_100": 3}.items():
        write_lighteval(newcomer.folder / "logs" / name, "org/tuned", marks(right, 4 - right))
    said = newcomer.call("import", "logs").stderr
    assert {checkpoint for _, checkpoint, _ in points(newcomer)} == {"Exp1_100", "Exp1_20", "Exp2_100"}
    pattern = re.search("--step-pattern '(.*)'", said)[1]
    assert "0 result(s) added" in newcomer.call("import", "logs", "--step-pattern", pattern).stderr
    curves = [("org/tuned-1", 20, 0.25), ("org/tuned-1", 100, 0.25), ("org/tuned-2", 100, 0.75)]
    assert points(newcomer) == curves
    for again in ("logs", "logs/Exp1_20"):
        assert "0 result(s) added" in newcomer.call("import", again).stderr
    assert points(newcomer) == curves


def test_result_that_is_superseded_is_said_and_importing_both_together_shows_it_again(newcomer):
    for name, right in {"a": 1, "b": 3}.items():
        write_lighteval(newcomer.folder / name, "org/tuned", marks(right, 4 - right))
    assert "superseded" not in newcomer.call("import", "a").stderr
    assert "superseded" in newcomer.call("import", "b").stderr
    newcomer.call("import", "a", "b")
    assert [(row["checkpoint"], row["value"]) for row in newcomer.query("scores")] == [("a", 0.25), ("b", 0.75)]


def test_folders_for_tasks_make_no_checkpoints_but_folders_for_runs_make_curves(newcomer):
    for task in ("sums", "products"):
        write_results(newcomer.folder / "tasks" / task / "step_5", "org/a", {task: marks(1, 1)})
    for run, step in (("sft", 5), ("dpo", 6)):
        write_results(newcomer.folder / "two" / run / f"step_{step}", "org/b", {"sums": marks(1, 1)})
    newcomer.call("import", "tasks", "two")
    assert [point[:2] for point in points(newcomer)] == [("org/a", 5), ("org/a", 5), ("org/b-dpo", 6), ("org/b-sft", 5)]


@pytest.mark.parametrize("form", [written, chosen, early, earliest])
def test_lightevals_details_are_compared_sample_by_sample(newcomer, form):
    write_lighteval(newcomer.folder / "out", "/x/run/checkpoint-1", [1, 1, 1, 0, 0], form)
    write_lighteval(newcomer.folder / "out", "/x/run/checkpoint-2", [0, 0, 1, 1, 0], form)
    first = min(newcomer.folder.rglob("details_*"))
    newcomer.call("import", first)
    assert "1 result(s) added, 1 already known" in newcomer.call("import", "out").stderr
    (row,) = newcomer.query("compare", "run@1", "run@2")
    assert (row["paired"], row["n"], row["fixed"], row["broke"]) == (True, 5, 1, 2)
    sample = newcomer.query("samples", "-c", "run@1")[0]
    assert "0 + 1?" in sample["prompt"]
    assert (sample["responses"], sample["target"]) == (([-1, -1.5], 0) if form is chosen else (["1"], "1"))


def test_damaged_details_leave_the_scores(newcomer):
    write_lighteval(newcomer.folder / "out", "org/name", [1, 0], written)
    next(newcomer.folder.rglob("details_*")).write_text("cut")
    assert "is not a details file" in newcomer.call("import", "out", status=1).stderr
    assert points(newcomer) == [("org/name", "main", 0.5)]
