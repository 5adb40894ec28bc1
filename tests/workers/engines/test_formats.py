"""The configs, tokenizers and layouts that real models have, and a plain Llama lacks, are read rightly."""

import json
import sqlite3
from contextlib import closing
from importlib import resources

import pytest

from evalsweep.tasks.requests import Request
from evalsweep.workers.encoding import Encoder, load_tokenizer
from support import tiny
from support.direct import ask, load, transformers_logprobs

CHOICES = [Request("loglikelihood", "What is 1 + 2?\nAnswer:", choice) for choice in (" 3", " yes", " no #%")]


def edit_config(folder, **changes):
    """A change to None removes the setting."""
    settings = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in settings.items() if changes.get(k, 0) is not None})
    )
    return folder


def planned(user, *arguments):
    return user.run("-t", "choose", "--limit", 10, "--dry-run", *arguments)["plan"][0]


def mistral3():
    from transformers import Mistral3Config, Mistral3ForConditionalGeneration

    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "head_dim": 8, "image_size": 28, "patch_size": 14}
    text = tiny.SIZES | {"model_type": "mistral", "vocab_size": 321, "sliding_window": None}
    return Mistral3ForConditionalGeneration(
        Mistral3Config(text_config=text, vision_config=vision, image_token_index=320)
    )


def qwen_vl():
    from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128}
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]}
    text = tiny.SIZES | {"vocab_size": 320, "rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 1}
    return Qwen2_5_VLForConditionalGeneration(Qwen2_5_VLConfig(text_config=text, vision_config=vision))


@pytest.mark.parametrize("build", [mistral3, qwen_vl])
def test_model_that_also_takes_images_is_scored_on_text_as_in_transformers(tmp_path, build):
    (model := build().eval()).save_pretrained(tmp_path)
    tiny.build_tokenizer().save_pretrained(tmp_path)
    engine, sink = load(tmp_path)
    expected = transformers_logprobs(model, engine.encoder, CHOICES)
    assert [response.logprob for response in ask(engine, sink, CHOICES)] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_config_without_a_dtype_takes_that_of_its_weights_unless_the_first_release_scored_it(user, model):
    import torch
    from transformers import AutoModelForCausalLM

    folder = tiny.copy(model, user.folder / "half")
    AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).save_pretrained(folder)
    arguments = ("-c", edit_config(folder, dtype=None), "--engine", "hf")
    half, full = (planned(user, *arguments, "--engine-arg", f"dtype={name}") for name in ("bfloat16", "float32"))
    assert planned(user, *arguments)["engine_key"] == half["engine_key"] != full["engine_key"]

    user.run(*arguments, "-t", "choose", "--limit", 10, "--engine-arg", "dtype=float32")
    assert planned(user, *arguments)["state"] == "pending"
    with closing(sqlite3.connect(user.store / "results.db")) as connection, connection:
        connection.execute("UPDATE runs SET versions = json_set(versions, '$.evalsweep', '0.1.0')")
    again = user.call("run", *user.data, *arguments, "-t", "choose", "--limit", 10, "--json")
    assert json.loads(again.stdout)["requests"]["computed"] == 0
    assert "stays at float32" in again.stderr and "--engine-arg dtype=bfloat16" in again.stderr


def test_bitsandbytes_weights_go_to_hf_and_are_refused_on_vllm(user, model):
    quantisation = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    folder = edit_config(tiny.copy(model, user.folder / "nf4"), quantization_config=quantisation)
    assert "Use --engine hf" in user.refused("-c", folder, "-t", "choose", "--engine", "vllm")
    assert planned(user, "-c", folder)["engine"] == "hf"


def test_kind_of_model_that_transformers_lacks_names_the_remedy(user, model):
    folder = edit_config(tiny.copy(model, user.folder / "new"), model_type="not_invented_yet")
    assert "upgrade transformers" in user.refused("-c", folder, "-t", "choose", "--engine", "hf")


def write_tekken(folder):
    """Writes the start of the vocabulary that mistral-common ships, which vLLM brings."""
    tekken = json.loads((resources.files("mistral_common") / "data" / "tekken_240911.json").read_text())
    tekken["vocab"] = tekken["vocab"][:290]
    tekken["config"] |= {"default_vocab_size": 320, "default_num_special_tokens": 30, "num_vocab_tokens": 290}
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return folder


@pytest.mark.runner
def test_tekken_file_beside_a_tokenizer_changes_no_token_and_no_template(tmp_path):
    folder = tiny.build_model(tmp_path, family="Mistral", sliding_window=None)

    def read():
        encoder = Encoder(load_tokenizer(folder, trust_remote_code=False))
        return encoder.encode(["What is 1 + 2?", encoder.chat([{"role": "user", "content": "yes"}])])

    expected = read()
    write_tekken(folder)
    assert read() == expected


def save_as_mistral(model, folder):
    """Mistral's own format has other names, and pairs the rows that RoPE rotates together."""
    from safetensors.torch import save_file

    names = {"model.embed_tokens": "tok_embeddings", "lm_head": "output", "model.": "", "self_attn.": "attention."}
    names |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm", "mlp.": "feed_forward."}
    names |= {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"} | {f"{x}_proj": f"w{x}" for x in "qkvo"}
    tensors = {}
    for name, tensor in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:
            tensor = tensor.view(-1, 2, 32, 128).transpose(1, 2).reshape(-1, 128)
        for before, after in names.items():
            name = name.replace(before, after)
        tensors[name] = tensor.contiguous()
    folder.mkdir()
    save_file(tensors, folder / "consolidated.safetensors")
    settings = {"dim": 128, "n_layers": 2, "head_dim": 64, "hidden_dim": 128, "n_heads": 2, "n_kv_heads": 1}
    settings |= {"rope_theta": 10000.0, "norm_eps": 1e-6, "vocab_size": 320, "max_position_embeddings": 2048}
    (folder / "params.json").write_text(json.dumps(settings))
    return write_tekken(folder)


@pytest.mark.runner
def test_folder_in_mistrals_own_format_scores_as_the_same_weights_do_in_transformers(user, tmp_path):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny.build_model(tmp_path / "hf", family="Mistral"))
    folder = save_as_mistral(model, user.folder / "ministral")
    assert "only vLLM can load" in user.refused("-c", folder, "-t", "choose", "--engine", "hf")
    assert user.run("-c", folder, "-t", "choose", "--limit", 2)["fallbacks"] == []
    encoder = Encoder(load_tokenizer(folder, trust_remote_code=False))
    assert encoder.encode(["A"]) == {"A": [1, 30 + ord("A")]}
    samples = user.query("samples")
    requests = [Request(r["kind"], r["prompt"], r["continuation"]) for sample in samples for r in sample["requests"]]
    stored = [response for sample in samples for response in sample["responses"]]
    assert stored and stored == pytest.approx(transformers_logprobs(model, encoder, requests), abs=1e-3)


@pytest.mark.runner
def test_kind_of_model_that_only_vllm_knows_is_planned_on_vllm(user, model):
    from transformers import CONFIG_MAPPING

    assert "kimi_k2" not in CONFIG_MAPPING
    folder = edit_config(tiny.copy(model, user.folder / "kimi"), model_type="kimi_k2")
    assert planned(user, "-c", folder)["engine"] == "vllm"
    assert "only vLLM can load" in user.refused("-c", folder, "-t", "choose", "--engine", "hf")
