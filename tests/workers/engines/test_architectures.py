"""The hf engine runs models other than the usual kind."""

import json

import pytest

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Request, Sampling
from evalsweep.workers.encoding import Encoder
from support import tiny
from support.direct import ask, load

CUSTOM_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({marker!r}).touch()

class CustomConfig(LlamaConfig):
    model_type = "custom"

class CustomModel(LlamaForCausalLM):
    config_class = CustomConfig

    def forward(self, input_ids, **settings):
        output = super().forward(input_ids, **settings)
        output.logits = output.logits * 0
        return output
"""


@pytest.mark.parametrize(
    ("family", "settings", "packs"),
    [
        ("Llama", {}, True),
        ("Qwen3", {"head_dim": 32}, True),
        ("Granite", {"logits_scaling": 4.0}, False),
        ("GPT2", {"max_position_embeddings": 64}, True),
        ("Mistral", {"sliding_window": 30}, False),
        ("Gemma2", {"sliding_window": 8, "head_dim": 32, "attn_logit_softcapping": None}, False),
        ("Mamba", {"state_size": 4}, False),
    ],
)
def test_batches_give_what_transformers_gives_for_one_request_alone(tmp_path, family, settings, packs):
    import torch
    from transformers import AutoModelForCausalLM

    folder = tiny.build_model(tmp_path / family, family=family, **settings)
    prompts = ["What is 1 + 2?", "What is 1 + 2?\nAnswer: 3\n#%&#%&#%&#%&#%&#%&#%&#%&#%&#%&#%&#%&#%&", "no"]
    requests = [Request("loglikelihood", prompt, choice) for prompt in prompts for choice in (" yes", " no #", " no %")]
    requests += [Request("generate_until", p, sampling=Sampling(n)) for p, n in zip(prompts, (8, 3, 40), strict=True)]
    engine, sink = load(folder)
    assert bool(sink.notices) != packs, "the plain path is taken with a notice"
    model, encoder = AutoModelForCausalLM.from_pretrained(folder).eval(), Encoder(tiny.build_tokenizer())
    for request, (span,), response in zip(requests, encoder.spans(requests), ask(engine, sink, requests), strict=True):
        tokens = torch.tensor([span.tokens])
        if request.sampling:
            written = model.generate(
                tokens, max_new_tokens=request.sampling.max_tokens, do_sample=False, pad_token_id=1
            )
            expected = encoder.tokenizer.decode(written[0, len(span.tokens) :]).removesuffix("</s>")
            assert response.text == expected.rstrip("\ufffd")
        else:
            logprobs = model(tokens).logits[0, :-1].log_softmax(1).gather(1, tokens[0, 1:, None])
            assert response.logprob == pytest.approx(logprobs[-span.scored :].sum().item(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Granite", {"logits_scaling": 4.0}),
        ("Gemma2", {"sliding_window": 8, "head_dim": 32}),
        ("Mistral", {"sliding_window": 30}),
    ],
)
def test_plain_path_reads_a_long_prompt_in_chunks_with_the_same_result(tmp_path, family, settings):
    folder = tiny.build_model(tmp_path / family, family=family, **settings)
    prompt = "What is 1 + 2? #%& " * 9
    requests = [Request("loglikelihood", prompt, " yes no"), Request("loglikelihood_rolling", prompt)]
    requests += [Request("generate_until", prompt, sampling=Sampling(6))]
    engine, sink = load(folder, 256, max_num_batched_tokens=16)
    widths = []
    engine._loaded.get_input_embeddings().register_forward_pre_hook(lambda _, ids: widths.append(ids[0].shape[1]))
    chunked, expected = ask(engine, sink, requests), ask(*load(folder, 256), requests)
    assert max(widths) == 16 and list(engine.fallbacks) == ["prefix_sharing"]
    assert [response.logprob for response in chunked] == pytest.approx([e.logprob for e in expected], abs=1e-3)
    assert chunked[2].text == expected[2].text


def test_checkpoints_own_sampling_defaults_do_not_apply(model, tmp_path):
    folder = tiny.copy(model, tmp_path / "opinionated")
    settings = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 3.0, "no_repeat_ngram_size": 1}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    requests = [Request("generate_until", "What is", sampling=Sampling(40))]
    assert ask(*load(folder), requests) == ask(*load(model), requests)


def test_sampling_follows_its_settings(model):
    engine, sink = load(model)

    def texts(seed=0, **settings):
        sampling = Sampling(1, **{"temperature": 1.0} | settings)
        requests = [Request("generate_until", "What is", sampling=sampling, seed=seed, repeat=n) for n in range(60)]
        return [response.text for response in ask(engine, sink, requests)]

    (greedy,) = ask(engine, sink, [Request("generate_until", "What is", sampling=Sampling(1))])
    assert texts() == texts() != texts(seed=1)
    assert len(set(texts())) > 20 and len(set(texts(top_k=3))) == 3
    assert set(texts(top_p=0.001)) == set(texts(min_p=1.0)) == set(texts(temperature=0.001)) == {greedy.text}


def test_hf_overrides_take_effect_or_are_refused(model):
    requests = [Request("loglikelihood", "What is 1 + 2?\nAnswer:", " yes")]
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    overrides = ({}, {"rope_theta": 10.0}, {"rope_scaling": yarn})
    assert len({ask(*load(model, hf_overrides=override), requests)[0].logprob for override in overrides}) == 3
    with pytest.raises(InputError, match="no setting rope_thetta"):
        load(model, hf_overrides={"rope_thetta": 10.0})


def test_missing_tensor_is_refused_not_filled_at_random(model, tmp_path):
    tiny.drop_tensor(tiny.copy(model, tmp_path / "partial"), "model.norm.weight")
    with pytest.raises(InputError, match=r"lack the tensor model\.norm\.weight"):
        load(tmp_path / "partial")


def test_weights_overwritten_after_loading_do_not_reach_the_model(model, tmp_path):
    weights = tiny.copy(model, tmp_path / "live") / "model.safetensors"
    engine, sink = load(weights.parent)
    size = weights.stat().st_size
    with weights.open("r+b") as stream:
        stream.seek(size // 2)
        stream.write(bytes(size // 2))
    requests = [Request("loglikelihood", "What is", " yes")]
    assert ask(engine, sink, requests) == ask(*load(model), requests)


@pytest.mark.slow
def test_custom_architecture_runs_only_when_trusted(user, model):
    folder, marker = tiny.copy(model, user.folder / "custom"), user.folder / "code-ran"
    (folder / "custom.py").write_text(CUSTOM_CODE.format(marker=str(marker)))
    config = json.loads((folder / "config.json").read_text()) | {
        "model_type": "custom",
        "architectures": ["CustomModel"],
    }
    config["auto_map"] = {"AutoConfig": "custom.CustomConfig", "AutoModelForCausalLM": "custom.CustomModel"}
    (folder / "config.json").write_text(json.dumps(config))
    user.env["HF_MODULES_CACHE"] = str(user.folder / "modules")
    arguments = ("-c", "custom", "-t", "read", "--limit", 2)
    assert "If you trust it, pass --trust-remote-code" in user.refused(*arguments)
    assert not marker.exists()
    assert user.run(*arguments, "--trust-remote-code")["scores"][0]["engine"] == "hf"
    for sample in user.query("samples"):
        uniform = -5.768321  # The log of 1 in 320.
        assert sample["responses"] == [pytest.approx(uniform * sample["requests"][0]["tokens"])]
