"""A value keeps the spelling that it was typed with, and a secret is kept nowhere."""

import json

import pytest

from evalsweep import Sweep
from evalsweep.orchestrator.sweep.lm_eval_line import as_sweep, parse
from evalsweep.orchestrator.sweep.sweep_file import parse_pairs
from evalsweep.tasks.redaction import redact, without_secrets


def load(tmp_path, text):
    (tmp_path / "sweep.yaml").write_text(f"tasks: [a]\n{text}\n")
    return Sweep.load(tmp_path / "sweep.yaml")


@pytest.mark.parametrize("typed", ["010", "1.10", "1e3", "0x1F", "no", "on", "2024-01-01", "1_000", "12:30", "+1"])
def test_text_keeps_its_spelling_in_a_sweep_file_and_in_a_flag(tmp_path, typed):
    entry = f"checkpoints:\n- path: run\n  model: {typed}\n  engine_args:\n    label: {typed}\n"
    sweep = load(tmp_path, f"{entry}system: {typed}\ngen:\n  until:\n  - {typed}")
    assert (sweep.checkpoints[0].model, sweep.system, sweep.gen["until"]) == (typed, typed, [typed])
    assert sweep.checkpoints[0].engine_args == parse_pairs("--engine-arg", [f"label={typed}"]) == {"label": typed}


def test_text_keeps_its_spelling_in_a_line_of_lm_eval():
    words = ["--model", "hf", "--model_args", "pretrained=org/name,revision=010", "--tasks", "a"]
    assert as_sweep(parse(words)).checkpoints[0].path == "org/name@010"


def test_labels_that_version_0_1_read_rightly_keep_their_type_and_so_their_key():
    labels = [parse_pairs("--engine-arg", [f"label={typed}"])["label"] for typed in ("7", "1.5", "fp8")]
    assert json.dumps(labels) == '[7, 1.5, "fp8"]'


def test_numbers_are_still_numbers(tmp_path):
    sweep = load(
        tmp_path, "checkpoints: [run]\nlimit: 10\nevery: 010\nengine_args: {max_num_seqs: 8, enforce_eager: yes}"
    )
    assert (sweep.limit, sweep.every, sweep.engine_args) == (10, 10, {"max_num_seqs": 8, "enforce_eager": True})
    assert parse_pairs("--gen", ["temperature=.5", "top_k=5"]) == {"temperature": 0.5, "top_k": 5}


@pytest.mark.parametrize(
    ("with_secret", "without"),
    [
        ({"loader": {"bucket": "b", "s3": {"secret_access_key": "hunter2"}}}, {"loader": {"bucket": "b"}}),
        ({"extra": [{"api_key": "hunter2", "region": "eu"}]}, {"extra": [{"region": "eu"}]}),
        ({"extra": {"headers": {"X-Anything": "hunter2"}}}, {}),
        ({"flags": "-c 512 --api-key hunter2"}, {"flags": "-c 512"}),
        ({"flags": ["-c", "512", "--hf-token", "hunter2"]}, {"flags": ["-c", "512"]}),
        ({"extra": '{"token": "hunter2", "a": 1}'}, {"extra": '{"a": 1}'}),
        ({"extra": {"source": "https://me:hunter2@example.org/a"}}, {"extra": {"source": "https://example.org/a"}}),
    ],
)
def test_secret_at_any_depth_is_neither_shown_nor_part_of_a_key(with_secret, without):
    assert "hunter2" not in json.dumps(redact(with_secret))
    assert without_secrets(with_secret) == without


def test_settings_that_only_look_like_secrets_are_left_alone():
    settings = {"add_bos_token": True, "hf_overrides": {"eos_token": "</s>", "pad_token_id": 0}, "label": "token=a"}
    assert redact(settings) == without_secrets(settings) == settings


def test_run_with_a_nested_secret_stores_none_and_is_reused_after_the_secret_changes(user, model):
    def run(secret):
        argument = f"loader={json.dumps({'bucket': 'b', 'credentials': {'key': secret}})}"
        return user.run("-c", model, "-t", "choose", "--limit", 10, "--engine", "scripted", "--engine-arg", argument)

    assert (run("hunter2")["requests"]["computed"], run("hunter3")["requests"]["computed"]) == (40, 0)
    assert not any(b"hunter" in file.read_bytes() for file in user.store.rglob("*") if file.is_file())
