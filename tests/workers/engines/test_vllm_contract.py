"""vLLM does what the engine relies on, in the CPU build of 0.32 and on the GPU model runner of 0.35."""

import contextlib
import shutil

import pytest

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Request, Sampling
from evalsweep.workers.checkpoint import files
from evalsweep.workers.checkpoint.links import links_folder
from evalsweep.workers.engines import vllm_swap
from evalsweep.workers.engines.base import ADAPTER
from evalsweep.workers.errors import shortage
from support import tiny
from support.adapters import build_adapter
from support.direct import ask, distinct_tokens, load, same, text, transformers_logprobs

pytestmark = [pytest.mark.vllm, pytest.mark.runner]

CHOICES = [Request("loglikelihood", text(70, 0), ending) for ending in ("#", "%", "&*=", "&*@#")]
ANSWER = Request("generate_until", text(40, 1), sampling=Sampling(5))
EXPERTS = {
    "family": "Qwen3Moe",
    "head_dim": 64,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@contextlib.contextmanager
def running(folder, window=256, **arguments):
    engine, sink = load(folder, window, "vllm", **arguments)
    with contextlib.closing(engine):
        assert (engine.fallbacks, sink.notices) == ({}, [])
        yield engine, sink


def plain(folder, requests):
    return ask(*load(folder, 256, enable_prefix_caching=False), requests)


@pytest.fixture(scope="module")
def llama(model):
    """0.35 runs this one through its Transformers backend, and the Qwen3 of other tests natively."""
    with running(model) as loaded:
        yield loaded


def test_choices_of_several_tokens_share_their_context_and_the_count_is_the_schedulers(llama, model, monkeypatch):
    engine, sink = llama
    scheduler = engine._engine.engine_core.engine_core.scheduler
    schedule, scheduled = scheduler.schedule, []

    def schedule_and_count(*arguments, **settings):
        scheduled.append((step := schedule(*arguments, **settings)).total_num_scheduled_tokens)
        return step

    monkeypatch.setattr(scheduler, "schedule", schedule_and_count)
    endings = ("#%&", "%&*", "&*=", "*=@")
    requests = [Request("loglikelihood", text(200, 5), ending) for ending in endings]
    sink.tokens = 0
    same(ask(engine, sink, requests), plain(model, requests))
    assert sink.tokens == sum(scheduled) <= 1.3 * distinct_tokens(engine.encoder, requests)


def test_swap_there_and_back_gives_the_numbers_and_text_of_transformers(llama, model, tmp_path):
    requests = [*CHOICES, ANSWER]
    for folder in (tiny.build_model(tmp_path / "other", seed=1), model):
        llama[0].swap(folder)
        same(ask(*llama, requests), plain(folder, requests))


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
def test_yarn_override_keeps_the_models_theta_and_stretches_its_window(tmp_path, family):
    from transformers import AutoModelForCausalLM

    rope = {"rope_type": "default", "rope_theta": 500.0}
    folder = tiny.build_model(tmp_path, family=family, head_dim=64, max_position_embeddings=64, rope_parameters=rope)
    stretched = AutoModelForCausalLM.from_pretrained(folder, rope_parameters=rope | YARN, max_position_embeddings=256)
    with running(folder, hf_overrides={"rope_scaling": YARN}) as (engine, sink):
        logprobs = [response.logprob for response in ask(engine, sink, CHOICES)]
    assert logprobs == pytest.approx(transformers_logprobs(stretched, engine.encoder, CHOICES), abs=1e-3)


def test_experts_are_swapped_and_a_reload_that_leaves_them_wrong_is_refused(tmp_path, monkeypatch):
    first, second = (tiny.build_model(tmp_path / str(seed), seed=seed, **EXPERTS) for seed in (1, 2))
    with running(first) as (engine, sink):
        unproven = vllm_swap.Swapper(engine._engine, first, engine.settings, engine._probe)
        for folder in (second, first):
            engine.swap(folder)
            same(ask(engine, sink, CHOICES), plain(folder, CHOICES))
        # This leaves what vLLM alone does on a CPU: every parameter filled, in a layout that its kernel misreads.
        monkeypatch.setattr(vllm_swap, "_repack_experts", lambda _: None)
        with pytest.raises(InputError, match="computes otherwise with experts"):
            unproven.swap(second)


def test_adapters_take_turns_on_one_base(model, tmp_path):
    merged, folders = [], [tiny.copy(model, tmp_path / f"step_{seed}") for seed in (1, 2)]
    for seed, folder in enumerate(folders):
        merged.append(build_adapter(model, tmp_path / "lora" / str(seed), seed=seed))
        shutil.copytree(tmp_path / "lora" / str(seed), folder / ADAPTER)
    with running(folders[0], adapter_layers=("q_proj", "v_proj")) as (engine, sink):
        same(ask(engine, sink, CHOICES), plain(merged[0], CHOICES))
        engine.swap(folders[1])
        same(ask(engine, sink, CHOICES), plain(merged[1], CHOICES))


def test_second_start_has_the_first_ones_key_in_the_compile_cache(model, tmp_path):
    from vllm.compilation.caching import aot_compile_hash_factors

    keys = []
    for checkpoint in (model, tiny.copy(model, tmp_path / "later", change=1)):
        by_name = {path.name: files.File(str(path)) for path in checkpoint.iterdir()}
        folder = links_folder(tmp_path, {name: files.digest_file(file) for name, file in by_name.items()})
        files.link(by_name, folder)
        with running(folder, 64) as (engine, _):
            keys.append(aot_compile_hash_factors(engine._engine.vllm_config))
    assert keys[0] == keys[1]


def test_vllms_own_error_for_too_small_a_cache_is_recognised(tmp_path):
    with pytest.raises(ValueError, match="KV cache") as raised:
        load(tiny.build_model(tmp_path, max_position_embeddings=2_200_000), 2_200_000, "vllm")
    assert shortage(raised.value) == "cache"
