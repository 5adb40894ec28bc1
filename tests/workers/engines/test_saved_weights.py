"""Weights and adapters score as transformers and peft score them, under whichever names they were saved."""

import json
import shutil

import pytest

from evalsweep.tasks.requests import Request
from evalsweep.workers.encoding import Encoder
from support import tiny
from support.direct import transformers_logprobs

ARGUMENTS = ("-t", "choose", "--limit", 10, "--engine", "hf")


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


def assert_scores_as(user, folder, reference, *flags):
    """Returns what the run said."""
    said = user.call("run", *user.data, "-c", folder, *ARGUMENTS, *flags).stderr
    samples = user.query("samples", "-c", folder)
    requests = [Request(own["kind"], own["prompt"], own["continuation"]) for row in samples for own in row["requests"]]
    expected = transformers_logprobs(reference.eval(), Encoder(tiny.build_tokenizer()), requests)
    assert requests and [value for row in samples for value in row["responses"]] == pytest.approx(expected, abs=1e-3)
    return said


def rename(file, new_name):
    from safetensors.torch import load_file, save_file

    save_file({new_name(name): tensor.clone() for name, tensor in load_file(file).items()}, file, {"format": "pt"})


def trained(base, kind="Lora", **settings):
    import peft
    import torch

    torch.manual_seed(0)
    settings = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"]} | settings
    adapted = peft.get_peft_model(base, getattr(peft, f"{kind}Config")(**settings))
    for parameter in (parameter for parameter in adapted.parameters() if parameter.requires_grad):
        parameter.data += 0.05 * torch.randn_like(parameter)
    return adapted


@pytest.mark.parametrize(
    "new_name",
    [
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace(".mlp", "._checkpoint_wrapped_module._orig_mod.mlp"),
        lambda name: f"model.{name}",
        lambda name: f"base_model.model.{name}",
        lambda name: name.replace("model.", "model.language_model."),
    ],
    ids=["DDP and torch.compile", "each layer wrapped", "Lightning", "peft", "a multimodal model's text"],
)
def test_wrappers_prefixes_are_taken_off(user, model, new_name):
    rename(tiny.copy(model, folder := user.folder / "wrapped") / "model.safetensors", new_name)
    assert_scores_as(user, folder, load(model))


def test_pickled_weights_are_unwrapped_too_and_vllm_names_the_prefix(user, model):
    import torch

    rename(tiny.copy(model, folder := user.folder / "wrapped") / "model.safetensors", "_orig_mod.{}".format)
    assert "prefix _orig_mod." in user.refused("-c", folder, "-t", "choose", "--engine", "vllm")
    (folder / "model.safetensors").unlink()
    torch.save(torch.compile(load(model)).state_dict(), folder / "pytorch_model.bin")
    assert_scores_as(user, folder, load(model))


@pytest.mark.parametrize(
    ("new_name", "cause"),
    [
        (lambda name: name.replace("self_attn.q_proj", "attention.wq"), "names of torchtitan"),
        (lambda name: name.replace("self_attn", "mixer"), "do not have the names of transformers"),
        (lambda name: name.replace("q_proj", "q_proj.lora_A.default"), "not merged"),
    ],
)
def test_names_that_are_not_the_models_are_refused_as_such(user, model, new_name, cause):
    rename(tiny.copy(model, user.folder / "odd") / "model.safetensors", new_name)
    assert cause in user.refused("-c", "odd", *ARGUMENTS)


def test_weights_without_a_config_or_an_index_take_the_config_of_their_run(user, model):
    (folder := tiny.copy(model, user.folder / "run") / "step-5").mkdir()
    (folder.parent / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    assert "have no config.json use that of run" in assert_scores_as(user, folder, load(model))


@pytest.mark.parametrize(
    ("rows", "tied", "settings"),
    [
        (324, False, {}),
        (324, True, {}),
        (324, False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (324, False, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
        (324, True, {"trainable_token_indices": [5, 321]}),
        (320, False, {}),
    ],
    ids=["untied", "tied", "modules to save", "adapted ends", "trainable tokens", "shrunk"],
)
def test_adapter_with_another_vocabulary_resizes_its_base(user, rows, tied, settings):
    base = load(tiny.build_model(user.folder / "base", tie_word_embeddings=tied))
    base.resize_token_embeddings(322, mean_resizing=False)
    base.save_pretrained(user.folder / "base")
    base.resize_token_embeddings(rows, mean_resizing=False)
    (adapted := trained(base, **settings)).save_pretrained(user.folder / "tuned", save_embedding_layers=True)
    assert_scores_as(user, user.folder / "tuned", adapted)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("IA3", {"feedforward_modules": []}),
        ("LoHa", {}),
        ("Lora", {"layer_replication": [[0, 2], [1, 2]]}),
        ("Vera", {"r": 4}),
        ("LNTuning", {"target_modules": ["norm"]}),
    ],
)
def test_other_kinds_of_adapter_score_as_in_peft(user, model, kind, settings):
    (adapted := trained(load(model), kind, **settings)).save_pretrained(user.folder / "tuned")
    assert_scores_as(user, user.folder / "tuned", adapted)


def test_adapter_of_the_prompt_is_refused(user, model):
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(load(model), config).save_pretrained(user.folder / "tuned")
    assert "works on the prompt (PROMPT_TUNING)" in user.refused("-c", "tuned", *ARGUMENTS)


@pytest.mark.parametrize("inner", ["_orig_mod.model.", "model.language_model.", "language_model.model.", ""])
def test_adapter_is_applied_whichever_class_held_its_layers(user, model, inner):
    (adapted := trained(load(model))).save_pretrained(folder := user.folder / "tuned")
    rename(
        folder / "adapter_model.safetensors", lambda name: name.replace("model.model.model.", f"model.model.{inner}")
    )
    assert_scores_as(user, folder, adapted)


@pytest.mark.parametrize("family", ["Gemma3", "Mistral3"])
def test_adapter_of_a_multimodal_base_scores_as_in_peft(user, family):
    import transformers

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 28, "patch_size": 14}
    text = tiny.SIZES | {"vocab_size": 320, "head_dim": 64, "bos_token_id": 0, "eos_token_id": 1}
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=vision, image_token_index=999)
    getattr(transformers, f"{family}ForConditionalGeneration")(config).save_pretrained(user.folder / "base")
    tiny.build_tokenizer().save_pretrained(user.folder / "base")
    base = transformers.AutoModelForImageTextToText.from_pretrained(user.folder / "base")
    (adapted := trained(base)).save_pretrained(user.folder / "tuned")
    assert_scores_as(user, user.folder / "tuned", adapted)


def test_adapter_of_experts_and_a_base_that_is_named_from_elsewhere(user):
    base = load(tiny.build_model(user.folder / "exp" / "base", family="Mixtral", num_local_experts=2))
    adapted = trained(base, target_parameters=["mlp.experts.down_proj"])
    adapted.peft_config["default"].base_model_name_or_path = "./base"
    adapted.save_pretrained(folder := user.folder / "exp" / "out" / "base" / "checkpoint-5")
    assert "run on exp/base." in assert_scores_as(user, folder, adapted)


def test_adapter_beside_merged_weights_is_applied_once(user, model):
    (adapted := trained(load(model))).save_pretrained(folder := tiny.copy(model, user.folder / "both"))
    (merged := adapted.merge_and_unload()).save_pretrained(user.folder / "merged")
    shutil.copy(user.folder / "merged" / "model.safetensors", folder)
    assert "run as the adapter on" in assert_scores_as(user, folder, merged)

    config = json.loads((folder / "adapter_config.json").read_text())
    for base in ("/gone", str(folder)):
        (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": base}))
        assert "add --base none" in user.refused("-c", folder, *ARGUMENTS)
    assert_scores_as(user, folder, merged, "--base", "none")
    (folder / "adapter_model.pt").touch()  # As torchtune leaves it.
    assert_scores_as(user, folder, merged)
    for name in ("adapter_model.pt", "adapter_model.safetensors"):
        (folder / name).unlink()
    assert "without their adapter" in assert_scores_as(user, folder, merged)
