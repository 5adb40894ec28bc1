"""Checkpoints are found, named and checked, and a sweep's settings are layered."""

import itertools
import json
from contextlib import closing

import pytest

from evalsweep.orchestrator import Sweep
from evalsweep.orchestrator.checkpoints.discovery import check_names, discover
from evalsweep.orchestrator.checkpoints.hub import Hub
from evalsweep.orchestrator.checkpoints.layout import find_layout
from evalsweep.orchestrator.checkpoints.picking import Picker, by_halves
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.orchestrator.sweep.spec import CheckpointSpec, checkpoint_entries, task_options
from evalsweep.orchestrator.sweep.sweep_file import parse_pairs
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.options import Options
from evalsweep.workers.checkpoint.weights import check_filled
from support import tiny


@pytest.fixture
def make(tmp_path, monkeypatch):
    def make(*folders):
        for folder in folders:
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            for name in ("config.json", "model.safetensors"):
                (tmp_path / folder / name).touch()

    monkeypatch.chdir(tmp_path)
    return make


@pytest.mark.parametrize(
    ("folders", "path", "expected"),
    [
        (["runs/math/checkpoint-2562"], "runs/math/checkpoint-2562", [("math", "checkpoint-2562", 2562)]),
        (["m/checkpoints/step_10", "m/checkpoints/step_9"], "m", [("m", "step_9", 9), ("m", "step_10", 10)]),
        (
            ["m/checkpoint-5", "m/final", "m/ema"],
            "m/",
            [("m", "checkpoint-5", 5), ("m", "ema", None), ("m", "final", None)],
        ),
        (["m", "m/checkpoint-5", "m/original"], "m", [("m", "checkpoint-5", 5), ("m", "m", None)]),
        (["m/global_step_5/actor/huggingface"], "m", [("m", "global_step_5", 5)]),
        (["runs/a/iter_0000500", "runs/b/1000"], "runs/*", [("a", "iter_0000500", 500), ("b", "1000", 1000)]),
        (["models/llama-3-8", "models/x[1]"], "models", [("llama-3-8", "llama-3-8", None), ("x[1]", "x[1]", None)]),
        ([], "org/name", [("org/name", "main", None)]),
        ([], "org/name@step3000", [("org/name", "step3000", 3000)]),
    ],
)
def test_checkpoints_are_found_and_named(make, folders, path, expected):
    make(*folders)
    assert [
        (checkpoint.model, checkpoint.name, checkpoint.step) for checkpoint in discover(CheckpointSpec(path=path))
    ] == expected


@pytest.mark.parametrize(
    ("files", "path", "kind", "command"),
    [
        (
            [
                "global_step_5/actor/model_world_size_8_rank_0.pt",
                "global_step_5/actor/huggingface/config.json",
                "global_step_5/critic/model_world_size_8_rank_0.pt",
            ],
            "global_step_5/actor",
            "FSDP",
            "--backend fsdp",
        ),
        (["step_5/.metadata", "step_5/__0_0.distcp"], "step_5", "FSDP", "merge-weights {src} {dst}"),
        (
            [
                "checkpoint-5/global_step5/mp_rank_00_model_states.pt",
                "checkpoint-5/zero_to_fp32.py",
                "checkpoint-5/trainer_state.json",
                "checkpoint-5/latest",
            ],
            "checkpoint-5",
            "DeepSpeed",
            "zero_to_fp32 {src} ",
        ),
        (
            ["global_step5/zero_pp_rank_0_mp_rank_00_model_states.pt", "zero_to_fp32.py", "latest"],
            "global_step5",
            "DeepSpeed",
            "--tag {name}",
        ),
        (["iter_0000005/mp_rank_00/model_optim_rng.pt"], "iter_0000005", "Megatron", "--megatron-path {src}"),
        (["iter_0000005/__0_0.distcp", "iter_0000005/metadata.json"], "iter_0000005", "Megatron", "--megatron-path"),
    ],
)
def test_distributed_checkpoints_are_recognised(tmp_path, files, path, kind, command):
    for name in files:
        (tmp_path / "m" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "m" / name).touch()
    (checkpoint,) = discover(CheckpointSpec(path=tmp_path / "m"))
    assert (checkpoint.label, checkpoint.path, checkpoint.distributed_format.name) == (
        "m@5",
        str(tmp_path / "m" / path),
        kind,
    )
    assert command in checkpoint.distributed_format.command


@pytest.mark.parametrize(
    ("files", "paths"),
    [
        (
            ["global_step_5/actor/model_world_size_1_rank_0.pt", "{0}/adapter_config.json"],
            ["global_step_5/actor/lora_adapter"],
        ),
        (["global_step_4/data.pt", "{0}/config.json", "{0}/model.safetensors"], ["global_step_5/actor/huggingface"]),
        (["{0}/config.json", "{0}/model.safetensors", "{0}/global_step5/mp_rank_00_model_states.pt"], ["checkpoint-5"]),
        (["{0}/mp_rank_00_model_states.pt"], ["checkpoint-5/global_step5"]),
    ],
    ids=[
        "verl's adapter",
        "what verl leaves of a deleted one",
        "DeepSpeed writing",
        "DeepSpeed writing its ranks alone",
    ],
)
def test_folders_in_the_midst_of_training_give_one_checkpoint(tmp_path, files, paths):
    for file in (tmp_path / "m" / name.format(*paths) for name in files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    checkpoints = discover(CheckpointSpec(path=tmp_path / "m"))
    assert [(checkpoint.label, checkpoint.path) for checkpoint in checkpoints] == [
        ("m@5", str(tmp_path / "m" / paths[0]))
    ]


def test_distributed_checkpoint_beside_loadable_weights_is_passed_over(make, tmp_path):
    make("m/checkpoint-5", "m/global_step_6/actor/huggingface", "m/checkpoint-7.tmp")
    (tmp_path / "m/checkpoint-5/global_step5").mkdir()
    for name in (
        "checkpoint-5/latest",
        "checkpoint-5/global_step5/mp_rank_00_model_states.pt",
        "global_step_6/actor/model_world_size_2_rank_0.pt",
    ):
        (tmp_path / "m" / name).touch()
    assert [(checkpoint.label, checkpoint.distributed_format) for checkpoint in discover(CheckpointSpec(path="m"))] == [
        ("m@5", None),
        ("m@6", None),
    ]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"every": 1000}, [1200, 2100, 3000, None]),
        ({"every": 600, "last": 3}, [2400, 3000, None]),
        ({"steps": "600:1200"}, [600, 900, 1200]),
        ({"steps": 900}, [900]),
        ({"steps": [None, 2000], "last": 1}, [1800]),
    ],
)
def test_checkpoints_are_picked_by_step(make, settings, expected):
    make(*(f"m/step_{step}" for step in range(300, 3001, 300)), "m/final")
    picker, checkpoints = Picker(), discover(CheckpointSpec(path="m", **settings))
    assert [checkpoint.step for checkpoint in picker.pick(checkpoints)] == expected
    if "last" not in settings:
        assert [
            checkpoint.step
            for checkpoint in picker.pick([checkpoint for checkpoint in checkpoints if checkpoint.step != expected[0]])
        ] == expected[1:]


@pytest.mark.parametrize("count", [0, 1, 2, 3, 10, 100])
def test_halving_takes_each_checkpoint_once_and_leaves_no_wide_gap(count):
    order = by_halves(range(count))
    assert sorted(order) == list(range(count)) and order[:1] == list(range(count))[-1:]
    for taken in range(2, count):
        assert max(b - a for a, b in itertools.pairwise(sorted(order[:taken]))) <= 2 * count / (taken - 1)


def test_two_sources_may_not_share_a_model_name(make):
    make("a/math/checkpoint-1", "b/math/checkpoint-2", "c/math/checkpoint-1")

    def check(*paths, **settings):
        check_names([checkpoint for path in paths for checkpoint in discover(CheckpointSpec(path=path, **settings))])

    with pytest.raises(InputError, match="would both be the model 'math'"):
        check("a/math", "b/math")
    check("a/math", "b/math", model="resumed")
    with pytest.raises(InputError, match="would both be resumed@1"):
        check("a/math", "c/math", model="resumed")


def test_only_files_that_are_loaded_make_the_fingerprint(model, tmp_path):
    folder = tiny.copy(model, tmp_path / "checkpoint")
    for name in (
        "optimizer.pt",
        "ema.safetensors",
        "pytorch_model.bin",
        "trainer_state.json",
        "zero_to_fp32.py",
        "layers.py",
    ):
        (folder / name).touch()
    (folder / "custom.py").write_text("from .layers import Block\n")
    (folder / "config.json").write_text(json.dumps({"auto_map": {"AutoModelForCausalLM": "custom.Model"}}))
    plain = {path.name for path in model.iterdir()}
    with closing(Database(tmp_path, create=True)) as database:

        def files(trusted, **settings):
            (checkpoint,) = discover(CheckpointSpec(path=folder, **settings))
            return find_layout(checkpoint, Hub(Memory(database), print), trust_remote_code=trusted).files

        assert files(False).keys() == plain
        assert files(True).keys() == plain | {"custom.py", "layers.py"}
        assert files(False, tokenizer=model)["tokenizer.json"].path == str(model / "tokenizer.json")


def test_renamed_tensors_pass_and_absent_ones_do_not():
    needed = {"model.embed": 10, "model.gate_up": 8}
    check_filled({"embed": 10, "gate": 4, "up": 4}, needed, "model")
    with pytest.raises(InputError, match="lack the tensor"):
        check_filled({"embed": 10, "gate": 4}, needed, "model")
    with pytest.raises(InputError, match="has 5 values"):
        check_filled({"embed": 5, "gate_up": 8}, needed, "model")


def test_task_entry_overrides_checkpoint_entry_overrides_flags_override_file(tmp_path):
    text = (
        "steps: 10:50\nfewshot: 1\nlimit: 5\ngen: {max_gen_toks: 9, top_k: 3}\nengine-args: {dtype: half}\n"
        "checkpoints: [a, {path: b, chat: true, fewshot: 3, model: 2025-01-31, engine_args: {max_num_seqs: 2}}]\n"
        "tasks: ['x,y', {name: z, fewshot: 4, limit: null, gen: {max_tokens: 7}}]\n"
    )
    (tmp_path / "sweep.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    sweep = Sweep.load(tmp_path / "sweep.yaml", fewshot=2, gen={"temperature": 1})
    a, b = checkpoint_entries(sweep)
    gen = {"max_tokens": 9, "top_k": 3, "temperature": 1.0}
    assert [task.name for task in sweep.tasks] == ["x", "y", "z"]
    assert task_options(a, sweep.tasks[0]) == Options(fewshot=2, limit=5, gen=gen)
    assert task_options(b, sweep.tasks[0]) == Options(fewshot=3, limit=5, gen=gen, chat=True)
    assert task_options(b, sweep.tasks[2]) == Options(fewshot=4, gen=gen | {"max_tokens": 7}, chat=True)
    assert a.steps == (10, 50)
    assert (b.model, b.engine_args) == ("2025-01-31", {"dtype": "half", "max_num_seqs": 2})


def test_flag_values_are_json_or_text():
    pairs = ["a=1", "b=.5", "c=True", 'd=["\\n", "x=1,y=2"]', "e=Question:", "max-num-seqs=no"]
    expected = {"a": 1, "b": 0.5, "c": True, "d": ["\n", "x=1,y=2"], "e": "Question:", "max_num_seqs": "no"}
    assert parse_pairs("--gen", pairs) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            ["smol-Q4_K_M.gguf", "smol.f16.gguf", "mmproj-f16.gguf", "imatrix.gguf"],
            [("smol", "Q4_K_M", None), ("smol", "f16", None)],
        ),
        (["big-Q8_0-00001-of-00002.gguf", "big-Q8_0-00002-of-00002.gguf"], [("big", "Q8_0", None)]),
        (["llama/ggml-model-f16.gguf", "other.gguf"], [("llama", "f16", None), ("other", "other", None)]),
        (
            ["math-step500-Q8_0.gguf", "math-step500-Q4_0.gguf"],
            [("math-Q4_0", "step-500", 500), ("math-Q8_0", "step-500", 500)],
        ),
        (["math/checkpoint-5/model.gguf", "math/final/model.gguf"], [("math", "step-5", 5), ("math", "final", None)]),
        (["smol/model.irpa"], [("smol", "smol", None)]),
    ],
)
def test_single_files_are_named_by_model_precision_and_step(tmp_path, files, expected):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert [
        (checkpoint.model, checkpoint.name, checkpoint.step) for checkpoint in discover(CheckpointSpec(path=tmp_path))
    ] == expected
