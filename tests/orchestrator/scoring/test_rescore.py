"""`rescore`: new scores from the store alone."""

import json
import shutil

import pytest

from support.user import DEFINITIONS, values

pytestmark = pytest.mark.slow


def test_changed_scorers_are_applied_without_checkpoints_or_data_and_a_run_agrees(returning, finished):
    edited = shutil.copytree(DEFINITIONS, returning.folder / "edited")
    with (edited / "write.yaml").open("a") as definition:
        definition.write("process_results: !function lengths.score\n")
    (edited / "lengths.py").write_text("def score(doc, texts):\n    return {'exact_match': len(texts[0])}\n")
    with (edited / "choose.yaml").open("a") as definition:
        definition.write("metric_list: [{metric: acc}]\n")
    before = returning.query("scores")
    gone = finished[0][1].rename(finished[0][1].with_name("gone"))
    try:
        result = returning.call("rescore", "--include-path", edited, "--format", "json")
    finally:
        gone.rename(finished[0][1])

    rows = json.loads(result.stdout)
    assert "8 result(s) rescored, 4 up to date" in result.stderr
    texts = [row["responses"][0] for row in returning.query("samples", "-c", "math@20", "-t", "write")]
    assert values(rows, "step")["write", "exact_match", "whole", 20] == pytest.approx(sum(map(len, texts)) / len(texts))
    assert all(row in returning.query("scores") for row in before)
    assert "0 result(s) rescored" in returning.call("rescore", "--include-path", edited, "-t", "write").stderr
    returning.data[1] = edited
    assert returning.run(*finished[0])["scores"] == rows


def test_responses_to_other_prompts_are_not_rescored(returning):
    edited = shutil.copytree(DEFINITIONS, returning.folder / "edited")
    with (edited / "write.yaml").open("a") as definition:
        definition.write("description: Be exact.\n")
    before = returning.query("scores", "--all")
    assert (
        "prompts or generation settings have changed"
        in returning.call("rescore", "--include-path", edited, "-t", "write", status=1).stderr
    )
    assert "--include-path" in returning.call("rescore", status=2).stderr
    assert returning.query("scores", "--all") == before


def test_responses_of_replaced_weights_do_not_supersede_those_of_the_new_ones(returning, finished):
    edited = shutil.copytree(DEFINITIONS, returning.folder / "edited")
    with (edited / "choose.yaml").open("a") as definition:
        definition.write("metric_list: [{metric: acc}]\n")
    replaced = shutil.copytree(finished[0][1] / "checkpoint-100", returning.folder / "math" / "checkpoint-20")
    (new,) = returning.run("--include-path", edited, "-c", replaced, "-t", "choose", "--engine", "hf")["scores"]
    returning.call("rescore", "--include-path", edited, "-c", "math@20", "-t", "choose")
    assert new in returning.query("scores")
