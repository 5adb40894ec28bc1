"""vLLM 0.35's own config classes take the arguments that we build for a GPU. No weights are loaded."""

import dataclasses

import pytest

from evalsweep.orchestrator.plan.engine_choice import choose_engine, split_arguments
from evalsweep.orchestrator.plan.probe import Probe, TokenizerSource
from evalsweep.orchestrator.scheduler.recovery import MemoryPlan
from evalsweep.orchestrator.sweep.spec import CheckpointSpec
from evalsweep.tasks.errors import InputError
from evalsweep.workers.checkpoint.files import File
from evalsweep.workers.engines import vllm_arguments
from support import tiny

pytestmark = pytest.mark.runner


def shape(vocabulary, hidden, layers, heads, shared_heads, positions, **settings):
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads}
    return sizes | {"num_key_value_heads": shared_heads, "max_position_embeddings": positions} | settings


def rope(theta, kind="default", **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta} | settings}


LLAMA_ROPE = rope(5e5, "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
LLAMA_ROPE["rope_parameters"]["original_max_position_embeddings"] = 8192
LLAMA = shape(128256, 4096, 32, 32, 8, 131072, intermediate_size=14336, **LLAMA_ROPE)
QWEN = shape(151936, 4096, 36, 32, 8, 40960, intermediate_size=12288, head_dim=128, **rope(1e6))
QWEN_MOE = shape(151936, 2048, 48, 32, 4, 262144, head_dim=128, num_experts=128, moe_intermediate_size=768, **rope(1e7))
GEMMA_ROPE = {"full_attention": rope(1e6, "linear", factor=8.0)["rope_parameters"]}
GEMMA_ROPE["sliding_attention"] = rope(1e4)["rope_parameters"]
GEMMA = shape(262208, 2560, 34, 8, 4, 131072, head_dim=256, sliding_window=1024, rope_parameters=GEMMA_ROPE)
OSS_ROPE = rope(150000.0, "yarn", factor=32.0, original_max_position_embeddings=4096, truncate=False)
OSS = shape(201088, 2880, 24, 64, 8, 131072, num_local_experts=32, **OSS_ROPE)
MISTRAL = shape(131072, 5120, 40, 32, 8, 131072, model_type="mistral", head_dim=128, sliding_window=None, **rope(1e9))
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}

MODELS = {
    "llama-3.1-8b": ("LlamaForCausalLM", LLAMA),
    "qwen3-8b": ("Qwen3ForCausalLM", QWEN),
    "qwen3-8b-fp8": ("Qwen3ForCausalLM", QWEN | {"quantization_config": FP8}),
    "qwen3-30b-a3b": ("Qwen3MoeForCausalLM", QWEN_MOE),
    "gemma-3-4b": ("Gemma3ForConditionalGeneration", {"text_config": GEMMA}),
    "gpt-oss-20b": ("GptOssForCausalLM", OSS | {"quantization_config": {"quant_method": "mxfp4"}}),
    "mistral-small-3.1": ("Mistral3ForConditionalGeneration", {"text_config": MISTRAL}),
}


@pytest.fixture
def build(tmp_path):
    """Goes from a config and `--engine-arg` to vLLM's arguments by the way that a run does."""
    import transformers

    vllm_arguments.prepare_environment()

    def build(name, *, changes=None, **engine_args):
        architecture, settings = MODELS[name]
        config_class = getattr(transformers, architecture).config_class
        config_class(**settings, architectures=[architecture], dtype="bfloat16").save_pretrained(tmp_path)
        tiny.build_tokenizer().save_pretrained(tmp_path)
        source = TokenizerSource({path.name: File(str(path)) for path in tmp_path.iterdir()}, name, False, None)
        facts = Probe(source, None, engine_args.get("hf_overrides", {})).run()
        arguments = split_arguments(CheckpointSpec(path=name, engine_args=engine_args))
        settings = dataclasses.replace(choose_engine("vllm", arguments, facts, 4000).settings, **changes or {})
        return {"model": str(tmp_path)} | vllm_arguments.build(tmp_path, settings, on_gpu=True)

    return build


def configure(arguments):
    from vllm import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    return EngineArgs(**arguments).create_engine_config(UsageContext.LLM_CLASS)


@pytest.mark.parametrize("name", MODELS)
def test_real_models_config_is_taken_with_the_shortcuts_on_and_vllms_own_memory_defaults(build, name):
    config = configure(arguments := build(name))
    assert not arguments.keys() & {"gpu_memory_utilization", "max_num_batched_tokens", "enforce_eager", "block_size"}
    assert config.cache_config.enable_prefix_caching and config.scheduler_config.enable_chunked_prefill
    assert (str(config.model_config.dtype), config.model_config.max_model_len) == ("torch.bfloat16", 4096)
    assert ("quantization_config" in MODELS[name][1]) == bool(config.model_config.quantization)


@pytest.mark.parametrize(("name", "theta"), [("qwen3-8b", 1e6), ("qwen3-30b-a3b", 1e7), ("mistral-small-3.1", 1e9)])
@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
def test_yarn_override_reaches_vllm_with_the_models_theta_and_window(build, name, theta, spelling):
    model = configure(build(name, hf_overrides={spelling: YARN}, max_model_len=131072)).model_config
    assert model.hf_text_config.rope_parameters == YARN | {"rope_theta": theta}
    assert model.max_model_len == 131072


def test_adapter_is_taken_in_half_precision_and_refused_at_float32(build):
    adapter = {"adapter_rank": 64, "adapter_layers": ("q_proj", "down_proj")}
    lora = configure(build("llama-3.1-8b", changes=adapter)).lora_config
    assert (lora.max_lora_rank, lora.target_modules) == (64, ["q_proj", "down_proj"])
    with pytest.raises(InputError, match="dtype=bfloat16"):
        build("llama-3.1-8b", changes=adapter, dtype="float32")


def test_each_shortage_changes_the_arguments_in_the_direction_that_helps(build):
    def after(kind, **engine_args):
        plan = MemoryPlan().after(kind)
        arguments = build("llama-3.1-8b", changes={"shrink": plan.shrink, "headroom": plan.headroom}, **engine_args)
        configure(arguments)
        return arguments.get("gpu_memory_utilization"), arguments.get("max_num_batched_tokens")

    assert after("work") == (0.95, 4096)
    assert after("cache") == (None, 4096)
    assert after("taken") == (pytest.approx(0.81, abs=0.01), None)
    assert after("cache", gpu_memory_utilization=0.5) == (0.5, 4096), "the rest may be another program's"


def test_arguments_that_we_leave_out_of_the_key_are_vllms():
    from vllm import EngineArgs

    accepted = {field.name for field in dataclasses.fields(EngineArgs)}
    assert vllm_arguments.DEFAULTS.keys() | vllm_arguments.NEUTRAL <= accepted
