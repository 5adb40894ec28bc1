"""Shared prefixes, refilled batches and swapped weights give what the plain path gives, on both engines."""

import json
import random

import pytest

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Request, Sampling
from evalsweep.workers.errors import is_out_of_memory
from support import tiny
from support.direct import ask, load, same, text
from support.user import read_trace

BLOCK = 32


def choices(context, seed):
    """Returns choices after `context` tokens, BOS included: of one token, and long and short ones that start alike."""
    start = text(40, seed + 1000)
    endings = ["#", "%", "#%", "#%&", "#%*", start + "#", start + "%"]
    return [Request("loglikelihood", text(context - 1, seed), ending) for ending in endings]


@pytest.fixture(scope="module")
def fast(model, engine):
    loaded, sink = load(model, 512, engine, max_num_seqs=4, max_num_batched_tokens=96)
    assert sink.notices == []
    yield loaded, sink
    loaded.close()


def plain(folder):
    return load(folder, 512, enable_prefix_caching=False)


@pytest.mark.parametrize("context", [1, 2, BLOCK - 2, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK - 1, 2 * BLOCK, 300])
def test_choices_that_start_alike_score_rightly_at_a_cache_blocks_edge(fast, model, context):
    requests = choices(context, seed=context)
    expected = ask(*plain(model), requests)
    same(ask(*fast, requests), expected)
    same(ask(*fast, requests[::-1]), expected[::-1])  # Now the cache holds the choices too.


def test_few_shot_block_and_question_are_computed_once(fast):
    block = text(8 * BLOCK - 1, seed=7)
    requests = [Request("loglikelihood", block + text(20, n), choice) for n in range(10) for choice in "#%&*"]
    fast[1].tokens = 0
    ask(*fast, requests)
    assert 8 * BLOCK + 10 * 15 < fast[1].tokens <= 8 * BLOCK + 10 * 20


def test_answers_that_end_at_different_times_share_a_batch_with_choices(fast, model):
    rng = random.Random(0)
    requests = [
        Request(
            "generate_until", text(40, 0) + text(rng.randrange(150), n), sampling=Sampling(rng.choice([1, 3, 30, 200]))
        )
        for n in range(14)
    ]
    requests += [*choices(50, seed=5), Request("loglikelihood_rolling", text(400, 6))]
    same(ask(*fast, requests), ask(*plain(model), requests))


def test_next_turn_computes_only_what_is_new_and_leaves_other_requests_right(model):
    engine, sink = load(model, 512, max_num_batched_tokens=32, max_num_seqs=3)
    prompts = [text(20, 0) + text(40, seed) for seed in range(1, 6)]
    for added in (0, 5, 70, 5):
        prompts = [prompt + text(added, seed) for seed, prompt in enumerate(prompts, 10)]
        requests = [Request("generate_until", prompt, sampling=Sampling(4)) for prompt in prompts]
        before = sink.tokens
        same(answers := ask(engine, sink, requests), ask(*plain(model), requests))
        assert not added or sink.tokens - before <= 5 * (added + 20)
        others = [
            Request("loglikelihood_rolling", prompts[-1]),
            Request("generate_until", prompts[-1][:50], sampling=Sampling(2, ("#",))),
        ]
        same(ask(engine, sink, others), ask(*plain(model), others))
        prompts = [prompt + answer.text for prompt, answer in zip(prompts, answers, strict=True)]


def test_long_prompt_shows_progress_before_its_answer(fast, model):
    for engine, sink in (fast, plain(model)):
        sink.signs_of_life = 0
        ask(engine, sink, [Request("loglikelihood", text(400, seed=11), "#")])
        assert sink.signs_of_life >= 3


def test_plain_path_bounds_its_logits_whatever_follows_the_head(tmp_path, monkeypatch):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from evalsweep.workers.engines import padded

    folder = tiny.build_model(tmp_path / "capped", family="Gemma2", head_dim=64, final_logit_softcapping=2.0)
    monkeypatch.setattr(padded, "_LOGITS_AT_ONCE", 320 * 7)
    engine, sink = plain(folder)
    sizes = []
    engine._batches._model.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(logits.numel()))
    documents = [text(length, seed=length) for length in (60, 3, 41)]
    responses = ask(engine, sink, [Request("loglikelihood_rolling", document) for document in documents])
    assert max(sizes) == 320 * 7
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for document, response in zip(documents, responses, strict=True):
        tokens = torch.tensor([tokenizer.encode(document)])
        assert response.logprob == pytest.approx(-model(tokens, labels=tokens).loss.item() * len(document), abs=1e-3)


def test_swap_there_and_back_equals_cold_loads(fast, model, tmp_path):
    other = tiny.build_model(tmp_path / "other", seed=1)
    requests = [*choices(100, seed=9), Request("generate_until", text(70, 9), sampling=Sampling(10))]
    first = ask(*fast, requests)
    fast[0].swap(other)
    second = ask(*fast, requests)
    fast[0].swap(model)
    same(ask(*fast, requests), first)
    same(second, ask(*plain(other), requests))
    assert abs(first[0].logprob - second[0].logprob) > 0.01


@pytest.mark.slow
def test_swap_reaches_an_output_head_that_is_tied_to_the_embedding(user, engine):
    for step in (1, 2):
        tiny.build_model(user.folder / "run" / f"step_{step}", seed=step, tie_word_embeddings=True)
    outcome = user.run("-c", "run", "-t", "choose", "--limit", 10, "--engine", engine)
    assert outcome["engines"] == {"starts": 1, "swaps": 1}
    cold = plain(user.folder / "run" / "step_1")
    for sample in user.query("samples", "-c", "run@1"):
        requests = [Request(sent["kind"], sent["prompt"], sent["continuation"]) for sent in sample["requests"]]
        assert sample["responses"] == pytest.approx([answer.logprob for answer in ask(*cold, requests)], abs=1e-3)


def test_checkpoint_with_a_missing_tensor_is_not_half_loaded(fast, model, tmp_path):
    tiny.drop_tensor(tiny.copy(model, tmp_path / "partial"), "model.layers.0.self_attn.k_proj.weight")
    with pytest.raises(InputError, match="tensor"):
        fast[0].swap(tmp_path / "partial")
    fast[0].swap(model)


def test_smaller_batch_after_running_out_of_memory_gives_the_same_responses(model, engine):
    import torch

    with pytest.raises(RuntimeError) as raised:
        torch.empty(1 << 58)
    assert is_out_of_memory(raised.value) and not is_out_of_memory(RuntimeError("shape mismatch"))
    requests = choices(200, seed=12)
    small, sink = load(model, 512, engine, shrink=4)
    same(ask(small, sink, requests), ask(*plain(model), requests))
    assert sink.signs_of_life > 200 // (1024 >> 4)
    small.close()


def test_token_that_the_model_lacks_fails_its_request_alone(model, tmp_path):
    folder = tiny.copy(model, tmp_path / "extended")
    tokenizer = tiny.build_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)
    bad, good = ask(*load(folder), [Request("loglikelihood", prompt, " yes") for prompt in ("<new>", "old")])
    assert "token 320" in bad.reason and good.logprob < 0


@pytest.mark.slow
def test_sweep_swaps_only_between_checkpoints_that_differ_in_weights_alone(user, model, engine):
    for step in (1, 2, 3):
        tiny.build_model(
            user.folder / "run" / f"step_{step}", seed=max(step, 2), rms_norm_eps=1e-6 if step > 1 else 2e-6
        )
    outcome = user.run("-c", "run", "-t", "choose", "--limit", 10, "--engine", engine)
    assert outcome["engines"] == {"starts": 2, "swaps": 1}
    assert outcome["tokens"]["saved"] > 0
    first, swapped, cold = (
        [row["responses"][0] for row in user.query("samples", "-c", f"run@{step}")] for step in (3, 2, 1)
    )
    assert swapped == pytest.approx(cold, abs=0.01)
    assert swapped != pytest.approx(first, abs=0.01)


@pytest.mark.slow
def test_failed_swap_falls_back_to_a_new_engine_and_no_swap_never_tries(user, model):
    for step in (1, 2):
        tiny.copy(model, user.folder / "run" / f"step_{step}", change=step)
    arguments = (
        "run",
        *user.data,
        "-c",
        "run",
        "-t",
        "choose",
        "--engine",
        "scripted",
        "--engine-arg",
        "no_swap=true",
        "--json",
    )
    failed, untried = user.call(*arguments), user.call(*arguments, "--no-swap", "--force")
    assert "run@1 could not be swapped in (RuntimeError: scripted failure)" in failed.stderr
    assert "swapped" not in untried.stderr
    assert [len(json.loads(result.stdout)["fallbacks"]) for result in (failed, untried)] == [1, 0]
    for result in (failed, untried):
        assert json.loads(result.stdout)["engines"] == {"starts": 2, "swaps": 0}


@pytest.mark.slow
def test_long_answers_start_first_and_history_gives_an_estimate(user, model):
    for step in (1, 2):
        tiny.copy(model, user.folder / "run" / f"step_{step}", change=step)
    trace = user.folder / "trace"
    arguments = ("-t", "choose,write", "--engine", "scripted", "--engine-arg", f"trace={trace}")
    arguments += ("--engine-arg", "long_on=What is 3")
    assert user.run("-c", "run", *arguments, "--dry-run")["worker_hours"] is None
    first = user.run("-c", "run/step_1", *arguments)
    planned = user.run("-c", "run", *arguments, "--dry-run")
    assert planned["tokens"]["pending"] == first["tokens"]["answered"]
    assert planned["worker_hours"] * 3600 == pytest.approx(first["seconds"]["loading"] + first["seconds"]["computing"])
    user.run("-c", "run", *arguments)
    before, after = ([line["tokens"] for line in read_trace(trace)[start : start + 250]] for start in (0, 250))
    assert after == sorted(before, reverse=True) != before
