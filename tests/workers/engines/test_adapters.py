"""LoRA adapters score as their merged models do, on both engines."""

import json

import pytest

from evalsweep.tasks.requests import Request
from support import tiny
from support.adapters import build_adapter
from support.direct import ask, load


def assert_equals_merged(user, step, merged):
    cold = load(merged, 512, enable_prefix_caching=False)
    samples = user.query("samples", "-c", f"lora@{step}", "-t", "choose")
    requests = [
        Request(sent["kind"], sent["prompt"], sent["continuation"]) for row in samples for sent in row["requests"]
    ]
    stored = [response for row in samples for response in row["responses"]]
    assert stored and stored == pytest.approx([answer.logprob for answer in ask(*cold, requests)], abs=1e-3)


@pytest.mark.slow
def test_adapters_run_on_one_loaded_base_and_equal_their_merged_models(user, model, engine):
    run = user.folder / "lora"
    merged = {
        1: build_adapter(model, run / "step_1", seed=1),
        2: build_adapter(model, run / "step_2", seed=2, r=8, target_modules=["down_proj", "k_proj"], use_rslora=True),
        3: build_adapter(model, run / "step_3", seed=3, target_modules="all-linear", alpha_pattern={"o_proj": 32}),
    }
    result = user.call("run", *user.data, "-c", run, "-t", "choose", "--limit", 10, "--engine", engine, "--json")
    assert json.loads(result.stdout)["engines"] == {"starts": 1, "swaps": 2}
    assert f"have no tokenizer use that of {model}" in result.stderr
    for step, folder in merged.items():
        assert_equals_merged(user, step, folder)


@pytest.mark.slow
def test_adapter_that_changes_nothing_is_an_error(user, model, engine):
    build_adapter(model, user.folder / "lora" / "step_0", seed=0, trained=False)
    assert "its adapter has no effect" in user.refused("-c", "lora", "-t", "choose", "--engine", engine)
    assert user.query("scores") == []


@pytest.mark.slow
def test_adapter_that_replaces_a_layer_gets_a_base_of_its_own(user, model):
    run = user.folder / "lora"
    merged = {
        step: build_adapter(model, run / f"step_{step}", seed=step, modules_to_save=["lm_head"] * (step - 1))
        for step in (1, 2)
    }
    assert "does more than plain LoRA" in user.refused("-c", run / "step_2", "-t", "choose", "--engine", "vllm")
    assert user.run("-c", run, "-t", "choose", "--limit", 10, "--engine", "hf")["engines"] == {"starts": 2, "swaps": 0}
    for step, folder in merged.items():
        assert_equals_merged(user, step, folder)


def test_adapter_is_keyed_by_its_base_and_refused_if_it_does_not_fit_it(user, model):
    from safetensors.torch import load_file, save_file

    folder = user.folder / "lora" / "step_1"
    build_adapter(model, folder, seed=1)
    other, same = tiny.copy(model, user.folder / "other", change=1), tiny.copy(model, user.folder / "same")

    def fingerprint(*flags):
        return user.run("-c", folder, "-t", "choose", "--dry-run", *flags)["plan"][0]["fingerprint"]

    assert fingerprint() == fingerprint("--base", same) != fingerprint("--base", other)
    assert "its base './gone' is not a folder here" in user.refused("-c", folder, "-t", "choose", "--base", "./gone")
    tensors = load_file(folder / "adapter_model.safetensors")
    renamed = {name.replace("layers.1.", "blocks.1."): tensor.clone() for name, tensor in tensors.items()}
    save_file(renamed, folder / "adapter_model.safetensors")
    assert "would not take effect: its base has no layer blocks.1" in user.refused("-c", folder, "-t", "choose")
