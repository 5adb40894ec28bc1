"""A checkpoint's place in its run is read from the names that trainers write."""

import contextlib
import json
import re
import shutil
import sqlite3
from pathlib import Path

import pytest

from evalsweep.orchestrator.checkpoints import distributed, ordering
from evalsweep.orchestrator.checkpoints.discovery import discover
from evalsweep.orchestrator.checkpoints.naming import Namer
from evalsweep.orchestrator.sweep.spec import CheckpointSpec
from support import tiny
from support.user import scripted


@pytest.fixture
def find(tmp_path, monkeypatch):
    """Makes the folders, as loadable checkpoints unless they name a file, and returns what `-c` finds."""

    def find(names, path="runs/m", **settings):
        for name in (Path("runs/m", name) for name in names.split()):
            is_file = name.suffix in (".pt", ".pth", ".distcp", ".ckpt", ".yaml", ".txt")
            for file in [name] if is_file else [name / "config.json", name / "model.safetensors"]:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.touch()
        return discover(CheckpointSpec(path=path, **settings))

    monkeypatch.chdir(tmp_path)
    return find


def labels(checkpoints):
    return " ".join(checkpoint.label for checkpoint in checkpoints)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("step10000-unsharded step2000-unsharded", "m@2000 m@10000"),
        ("step12000-tokens50B step1000-tokens4B", "m@1000 m@12000"),
        ("model_step_1500_loss_0.9 model_step_500_loss_1.2", "m@500 m@1500"),
        ("loss1.2-step500 loss0.9-step1500", "m@500 m@1500"),
        ("2026-01-02_step_20 2026-01-01_step_3", "m@3 m@20"),
        ("llama-3.1-8b-step1500 llama-3.1-8b-step500", "m@500 m@1500"),
        ("checkpoints/llama_iter_0001500 checkpoints/llama_iter_0000500", "m@500 m@1500"),
        ("step10k step1.5k 500steps", "m@500 m@1500 m@10000"),
        ("sft-1000steps-checkpoint-400 sft-1000steps-checkpoint-30", "m@30 m@400"),
        ("val_f1=0.75-step=1000 val_f1=0.71-step=500", "m@500 m@1000"),
        ("step_10_000 step_2_000", "m@2000 m@10000"),
        ("step_1/policy step_1/student step_2/student", "m@1 m-student@1 m-student@2"),
        ("step_1/actor/huggingface step_1/actor_hf", "m@1 m-actor_hf@1"),
        ("model_1000 model_200", "m@200 m@1000"),
        ("epoch=1-step=1000.ckpt/hf epoch=0-step=500.ckpt/hf", "m@500 m@1000"),
        ("ep1-ba1000 ep0-ba500", "m@500 m@1000"),
        ("epoch_10 epoch_2 epoch_0", "m@0 m@2 m@10"),
        ("checkpoint-epoch-10 checkpoint-epoch-2", "m@2 m@10"),
        ("tokens1.2T tokens500B", "m@500000000000 m@1200000000000"),
        ("epoch_10.5 epoch_2", "m@epoch_2 m@epoch_10.5"),
        ("epoch_1 step_500 final", "m@500 m@epoch_1 m@final"),
        ("v10 v2 final", "m@v2 m@v10 m@final"),
        ("checkpoint-20/hf_converted_checkpoint checkpoint-100/anything", "m@20 m@100"),
        ("step_5/policy step_5/critic step_5/ref step_5/reward_model", "m@5"),
        ("step_5/hf_export step_5/ema", "m@5 m-ema@5"),
        ("checkpoint-5 checkpoint-5-ema", "m@5 m-ema@5"),
        ("stage1-step1000 stage1-step9000 stage2-step1000", "m@1000 m@9000 m-stage2@1000"),
        (
            "stage2-ingredient1-step5-tokens1B stage2-ingredient2-step5-tokens1B",
            "m-stage2-ingredient1@5 m-stage2-ingredient2@5",
        ),
        ("sft-step5 sft-step9 dpo-step5 dpo-step9", "m-dpo@5 m-dpo@9 m-sft@5 m-sft@9"),
        ("epoch0_step100 epoch0_step200 epoch1_step100", "m-epoch0@100 m-epoch0@200 m-epoch1@100"),
    ],
)
@pytest.mark.parametrize("path", ["runs/m", "runs", "runs/m/*"])
def test_order_and_curves_follow_the_training_however_the_run_is_named(find, names, expected, path):
    if names.startswith("v10") and path != "runs/m":
        expected = "m@final v10 v2"  # Without a number that is known to count, each could be a model of its own.
    assert labels(find(names, path)) == expected


@pytest.mark.parametrize("name", ["Step-3.5-Flash", "Step3-VL-10B", "llama-3epochs", "gemma-2-9b-it", "checkpoint-7b"])
def test_model_whose_name_has_a_number_keeps_its_name(find, name):
    assert labels(find(f"../../models/{name}", "models")) == labels(find("", f"models/{name}")) == name


def test_runs_side_by_side_are_models_by_their_own_names(find):
    assert labels(find("../a-step1 ../a-step2 ../b-step1 ../b-step2", "runs")) == "a@1 a@2 b@1 b@2"


def test_models_that_differ_in_their_length_of_training_stay_apart(find):
    assert labels(find("../../models/sft-1epoch ../../models/sft-3epochs", "models")) == "sft-1epoch sft-3epochs"


def test_final_model_stays_with_its_run_though_the_runs_name_has_a_number(find):
    found = find("sft_ep1 sft_ep1/checkpoint-5 sft_ep3 sft_ep3/checkpoint-5", "runs/m/*")
    assert labels(found) == "sft_ep1@5 sft_ep1 sft_ep3@5 sft_ep3"


def test_names_do_not_change_when_the_trainer_deletes_a_checkpoint(user, model):
    for change, name in enumerate(("sft-step100", "dpo-step100"), 1):
        tiny.copy(model, user.folder / "x" / name, change=change)
    scores = user.run("-c", "x", "-t", "choose", *scripted())["scores"]
    shutil.rmtree(user.folder / "x" / "sft-step100")
    user.run("-c", "x", "-t", "choose", *scripted())
    assert user.query("scores") == scores and {row["model"] for row in scores} == {"x-sft", "x-dpo"}


def test_users_name_stands_unless_it_would_join_stages(find):
    assert labels(find("stage1-step5 stage2-step5", model="x")) == "x@5 x-stage2@5"
    assert labels(find("", "runs/m/stage2*", model="x")) == "x@5"


def test_hub_revisions_are_read_as_folders_are():
    names = Namer(None, lambda _: []).revision("org/olmo", "stage2-ingredient3-step1000-tokens5B")
    assert (names.model, names.step) == ("org/olmo-stage2-ingredient3", 1000)


def test_epoch_takes_its_step_from_the_trainers_state(find):
    find("epoch_1")
    Path("runs/m/epoch_1/trainer_state.json").write_text(json.dumps({"global_step": 640}))
    assert labels(find("")) == "m@640"


@pytest.mark.parametrize(
    ("names", "said"),
    [
        ("checkpoint-5 checkpoint-9 final best", None),
        ("epoch_0 epoch_1", "numbered by epochs"),
        ("checkpoint-5 checkpoint-5-merged", "share the step 5"),
        ("stage1-step5 stage2-step5", "m, m-stage2 are stages"),
        ("checkpoint_1_500 checkpoint_2_1000", "no step for"),
        ("checkpoint-1000 interrupted-checkpoint-1200", "one curve, though"),
        ("alpha beta", "no step for alpha, beta"),
    ],
)
def test_what_cannot_be_ordered_is_said(find, names, said):
    assert [said in text for text in ordering.notices(find(names))] == [True] * bool(said)


def test_pattern_that_the_notice_suggests_works(find):
    (notice,) = ordering.notices(find("snap7_100 snap8_20"))
    pattern = re.search("--step-pattern '(.*)'", notice)[1]
    assert labels(find("", step_pattern=pattern)) == "m@20 m@100"
    assert labels(find("", step_pattern="{run}_{step}")) == "m-snap7@100 m-snap8@20"
    assert any("changes no step" in text for text in ordering.notices(find("", step_pattern="x{step}")))


@pytest.mark.parametrize(
    "names",
    [
        "checkpoint-5/pytorch_model_fsdp_0/__0_0.distcp checkpoint-5/hf_converted_checkpoint",
        "step5/config.yaml step5/rank0.pt step5-hf",
        "step5-hf eval_step5_logs/out.txt",
    ],
)
def test_export_is_taken_in_place_of_the_trainers_own_files(find, names):
    assert [(found.label, found.distributed_format) for found in find(names)] == [("m@5", None)]


@pytest.mark.parametrize(
    ("names", "said"),
    [
        ("checkpoints/epoch=0-step=5.ckpt", "Lightning"),
        ("step5-unsharded/config.yaml step5-unsharded/model.pt", "OLMo"),
        ("step5/model_and_optim/__0_0.distcp", "OLMo-core"),
        ("step-00000005/lit_model.pth", "LitGPT"),
        ("checkpoint/step-5/__0_0.distcp", "torchtitan"),
    ],
)
def test_trainers_own_format_is_named_with_the_way_to_convert_it(find, names, said):
    (found,) = find(names)
    if said == "torchtitan":
        Path(found.path, ".metadata").write_bytes(b"\x80\x04\x8c\x1clayers.0.attention.wq.weight\x94")
    error = distributed.needs_converting(found.path, found.distributed_format)
    assert (
        found.label == "m@5" and said in error.cause and "--convert" in error.remedy and "accelerate" not in str(error)
    )


def test_lightning_file_is_swept_through_the_users_converter(user, model):
    (file := user.folder / "m" / "checkpoints" / "epoch=0-step=5.ckpt").parent.mkdir(parents=True)
    shutil.copy(model / "model.safetensors", file)
    shutil.copytree(model, user.folder / "m", ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    outcome = user.run("-c", "m", "-t", "choose", *scripted(), "--convert", "cp {src} {dst}/model.safetensors")
    assert {(row["model"], row["step"]) for row in outcome["scores"]} == {("m", 5)}


def test_results_that_were_stored_without_steps_join_the_curve_and_are_not_computed_again(user, model):
    run = user.folder / "runs" / "m"
    for change, name in enumerate(("step20-unsharded", "step100-unsharded", "step300-unsharded", "stage2-step20"), 1):
        tiny.copy(model, run / name, change=change)
    arguments = ("-c", run, "-t", "choose", *scripted())
    expected = user.run(*arguments)["scores"]
    # These are the names that version 0.1 gave them, for `-c runs/m` and for `-c runs/m/step100-unsharded`.
    with contextlib.closing(sqlite3.connect(user.store / "results.db")) as database, database:
        database.execute("UPDATE results SET model = 'm', step = iif(checkpoint LIKE 'stage%', step, NULL)")
        database.execute("UPDATE results SET model = checkpoint WHERE checkpoint = 'step100-unsharded'")
    shutil.rmtree(run / "step300-unsharded")
    assert user.run(*arguments)["requests"]["computed"] == 0
    assert user.query("scores", "--all") == expected


def test_pattern_that_is_given_later_moves_stored_results_but_not_those_that_the_user_named(user, model):
    for step in (20, 100):
        tiny.copy(model, user.folder / "m" / f"snap_{step}", change=step)
    arguments = ("-c", "m", "-t", "choose", *scripted())
    user.run(*arguments, "--model", "mine")
    user.run(*arguments)
    assert user.run(*arguments, "--step-pattern", "snap_{step}")["requests"]["computed"] == 0
    user.run(*arguments)
    places = [(row["model"], row["step"]) for row in user.query("scores", "--all", "--metric", "acc")]
    assert places == [("m", 20), ("m", 100), ("mine", None), ("mine", None)]
