"""Bad input gets a short error with its remedy and exit status 2, and leaves the store as it was."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from support import tiny


def contents(user):
    with closing(sqlite3.connect(user.store / "results.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        tables = [
            database.execute(f"SELECT * FROM {name}").fetchall() for name in ("results", "scores", "journal", "runs")
        ]
    return tables, sorted(user.store.glob("results/*/*"))


@pytest.fixture
def refused(returning):
    def refused(*arguments):
        before = contents(returning)
        error = returning.refused(*arguments)
        assert contents(returning) == before
        return error

    return refused


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["-t", "arc_esay"], "unknown task 'arc_esay'.\n       Did you mean arc_easy"),
        ([], "no tasks are given.\n       Name them with -t"),
        (["-t", "humaneval"], "runs code that the model writes"),
        (["-t", "mmmu_val_art"], "needs images or audio"),
        (["-t", "choose", "--lengths", "4k"], "--lengths is for RULER's tasks"),
        (["-t", "ruler", "--lengths", "4kb"], "as in 4096,8192 or 4k,8k"),
        (["-t", "gpqa:diamond|5"], "takes no examples"),
        (["-t", "choose", "--limit", "0"], "limit cannot be 0"),
        (["-t", "choose", "--workers", "0"], "workers cannot be 0"),
        (["-t", "choose", "--steps", "9:1"], "the first and the last step"),
        (["-t", "choose", "--stall-timeout", "soon"], "as 90s, 30m"),
        (["-t", "choose", "--idle-exit", "5m"], "Add --watch"),
        (["-t", "choose", "--convert", "cp {src} {dst} && sync"], "runs without a shell"),
        (["-t", "choose", "--truncate", "right"], "should be 'left'"),
        (["-t", "write", "--gen", "temprature=1"], "temprature is not supported"),
        (["-t", "write", "--gen", "temperature=1,top_p=0.9"], "Repeat the flag"),
        (["-t", "choose", "--engine", "vlm"], "unknown engine 'vlm'"),
        (["-t", "choose", "--engine", "misspelt"], "(scripted_engine:Scirpted) cannot be imported: AttributeError"),
        (["-t", "choose", "--engine", "mistaken"], "(pathlib:Path) is not a subclass of Engine"),
        (["-t", "choose", "--engine-arg", "dtype=int3"], "Use auto, float32"),
        (["-t", "choose", "--engine-arg", "max_model_len=9000"], "the model has 2,048 positions"),
        (["-t", "choose", "--engine", "hf", "--engine-arg", "swap=1"], "the hf engine has no argument swap"),
        (["-t", "choose", "--data-dir", "nowhere"], "--data-dir nowhere is not a folder"),
        (["-t", "choose", "--tokenizer", "./nowhere"], "--tokenizer ./nowhere is not a folder"),
    ],
)
def test_bad_flag(refused, model, arguments, expected):
    assert expected in refused("-c", model, *arguments)


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def lose_a_weight_file(folder):
    weight_map = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    (folder / "model.safetensors").rename(folder / weight_map["a"])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (shutil.rmtree, "the checkpoint runs/step_5 does not exist"),
        (
            rewrite("model.safetensors", lambda old: old[:-100]),
            "runs/step_5/model.safetensors is incomplete or corrupt",
        ),
        (rewrite("model.safetensors", lambda _: b""), "is incomplete or corrupt: header too small"),
        (rewrite("model.safetensors", lambda _: b"version https://git-lfs"), "git lfs pull"),
        (rewrite("config.json", lambda old: old[:50]), "config.json is not valid JSON"),
        (lose_a_weight_file, "model-00002-of-00002.safetensors is missing"),
        (lambda folder: (folder / "config.json").unlink(), "config.json is missing"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer.\n       Name a folder or hub id"),
        (
            lambda folder: tiny.drop_tensor(folder, "model.layers.1.mlp.up_proj.weight"),
            "lack the tensor model.layers.1",
        ),
    ],
)
def test_missing_or_corrupt_checkpoint(refused, returning, model, damage, expected):
    damage(tiny.copy(model, returning.folder / "runs" / "step_5"))
    assert expected in refused("-c", "runs/step_5", "-t", "choose")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (None, "sweep.yaml cannot be read"),
        ("tasks: [choose\ncheckpoints: x", "sweep.yaml, line 2 is not valid YAML"),
        ("- choose", "is not a sweep file"),
        ("tasks: [a]\ncheckpoints: [x]\ntasks: [b]", "line 3 is not valid YAML: `tasks` is given twice"),
        ("task: [choose]\ncheckpoints: [x]", "unknown setting task.\n       Did you mean tasks?"),
        ("tasks: [{name: choose, few_shot: 5}]\ncheckpoints: [x]", "tasks[0].few_shot.\n       Did you mean fewshot?"),
        ("tasks: [{fewshot: 5}]\ncheckpoints: [x]", "tasks[0].name is missing"),
        ("tasks: [choose]\ncheckpoints: [x]\nfewshot: many", "fewshot cannot be 'many'"),
    ],
)
def test_bad_sweep_file(refused, returning, text, expected):
    if text:
        (returning.folder / "sweep.yaml").write_text(text)
    assert expected in refused("sweep.yaml")


def test_prompt_that_does_not_fit_is_refused_with_both_numbers(refused, model):
    error = refused("-c", model, "-t", "choose", "--fewshot", 10, "--engine-arg", "max_model_len=32")
    assert "cannot take choose: sample 0: its prompt has 1" in error
    assert "the window of 32" in error and "--truncate left" in error


def test_split_that_a_mirror_lacks_matters_only_when_it_is_used(refused, returning, model, mirror):
    data = shutil.copytree(mirror, returning.folder / "data")
    (data / "tests/sums/default/train.jsonl").unlink()
    tasks = ["choose", {"name": "write", "fewshot": 1}]
    error = refused(returning.write_sweep(checkpoints=[model], tasks=tasks), "--data-dir", data)
    assert "write: its data has no `train` split" in error and "tests/sums/default/train.jsonl" in error


def test_store_that_is_not_one_is_left_alone(user, model):
    (user.folder / "other").mkdir()
    (user.folder / "other" / "results.db").write_text("not a database, though long enough to be taken for one" * 9)
    assert "file is not a database" in user.refused("-c", model, "-t", "choose", "--store", "other")
    assert (user.folder / "other" / "results.db").read_text().startswith("not a database")


@pytest.mark.vllm
@pytest.mark.slow
def test_unknown_vllm_argument_is_named(user, model):
    error = user.refused("-c", model, "-t", "choose", "--engine", "vllm", "--engine-arg", "max_num_seq=4")
    assert "vLLM has no argument max_num_seq.\n       Did you mean max_num_seqs?" in error
