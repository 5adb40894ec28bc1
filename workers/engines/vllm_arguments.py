"""Builds vLLM's arguments and environment, and lists the arguments that change no numbers."""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evalsweep.tasks.errors import InputError
from evalsweep.workers.checkpoint import positions
from evalsweep.workers.checkpoint.config import ROPE_NAMES, changes_rope, load_config
from evalsweep.workers.devices import vllm_build
from evalsweep.workers.engines.base import Settings

NEUTRAL = frozenset(
    {
        "async_scheduling",
        "block_size",
        "compilation_config",
        "cpu_offload_gb",
        "cudagraph_capture_sizes",
        "disable_custom_all_reduce",
        "disable_log_stats",
        "distributed_executor_backend",
        "download_dir",
        "enable_chunked_prefill",
        "enable_expert_parallel",
        "enable_prefix_caching",
        "enforce_eager",
        "gpu_memory_utilization",
        "kv_cache_memory_bytes",
        "language_model_only",
        "long_prefill_token_threshold",
        "max_cudagraph_capture_size",
        "max_logprobs",
        "max_lora_rank",
        "max_num_batched_tokens",
        "max_num_seqs",
        "max_parallel_loading_workers",
        "num_gpu_blocks_override",
        "pipeline_parallel_size",
        "safetensors_load_strategy",
        "scheduling_policy",
        "seed",
        "tensor_parallel_size",
        "use_tqdm_on_load",
    }
)
DEFAULTS: Mapping[str, Any] = {
    "config_format": "auto",
    "convert": "auto",
    "disable_sliding_window": False,
    "enable_lora": False,
    "kv_cache_dtype": "auto",
    "load_format": "auto",
    "model_impl": "auto",
    "runner": "auto",
    "tokenizer_mode": "auto",
}
_RESERVED = {
    "model": "Name the checkpoint with -c.",
    "revision": "Name it as -c org/name@revision.",
    "tokenizer": "Use --tokenizer.",
    "tokenizer_revision": "Use --tokenizer org/name@revision.",
    "data_parallel_size": "Use --workers.",
    "generation_config": "Use --gen.",
    "override_generation_config": "Use --gen.",
    "logprobs_mode": "Scores need the raw log-probabilities.",
}
_LOGPROB_BYTES = 2 << 30
_USUAL_ROWS, _USUAL_TOKENS = 256, 8192
_HEADROOM_STEP = 0.95


def check(arguments: Mapping[str, Any]) -> None:
    if reserved := sorted(arguments.keys() & _RESERVED.keys()):
        raise InputError(f"evalsweep sets vLLM's {reserved[0]} itself.", _RESERVED[reserved[0]])
    if arguments.get("distributed_executor_backend") == "ray":
        raise InputError(
            "vLLM's Ray executor cannot run inside a Ray worker.", "Leave out distributed_executor_backend."
        )
    for name in ("tensor_parallel_size", "pipeline_parallel_size"):
        if type(size := arguments.get(name, 1)) is not int or size < 1:
            raise InputError(f"{name} must be a whole number above 0, not {size!r}.")


def gpus(arguments: Mapping[str, Any]) -> int:
    return int(arguments.get("tensor_parallel_size", 1) * arguments.get("pipeline_parallel_size", 1))


def build(folder: Path, settings: Settings, *, on_gpu: bool) -> dict[str, Any]:
    """Returns the arguments of vLLM's `LLM`, apart from the model."""
    from vllm import EngineArgs

    accepted = [field.name for field in dataclasses.fields(EngineArgs)]
    if unknown := sorted(settings.arguments.keys() - set(accepted)):
        near = difflib.get_close_matches(unknown[0], accepted, n=1)
        remedy = f"Did you mean {near[0]}?" if near else "`vllm serve --help` lists them."
        raise InputError(f"vLLM has no argument {unknown[0]}.", remedy)
    overrides = settings.arguments.get("hf_overrides", {})
    config = load_config(folder, overrides, trust_remote_code=settings.trust_remote_code, strict=False)
    if on_gpu and settings.dtype == "float32":
        _check_float32(config, settings)
    defaults: dict[str, Any] = {
        "dtype": settings.dtype,
        "max_model_len": settings.window,
        "trust_remote_code": settings.trust_remote_code,
        "generation_config": "vllm",
        "enable_prefix_caching": True,
        "enable_chunked_prefill": True,
        "use_tqdm_on_load": False,
        # A multimodal model would set memory and batch room aside for images that never come.
        "language_model_only": True,
    }
    if gpus(settings.arguments) > 1:
        defaults["distributed_executor_backend"] = "mp"
    if not on_gpu:
        # Compiling takes longer than it saves here, and the default block of 128 tokens wastes shared prefixes.
        defaults |= {"enforce_eager": True, "block_size": 32, "max_num_batched_tokens": 1024}
    elif "enable_extensible_kv_cache" not in accepted:
        # Before vLLM measured its memory, it left out a chunk's prompt log-probabilities: tokens x vocabulary floats.
        defaults["gpu_memory_utilization"] = 0.85
        if settings.arguments.get("enable_chunked_prefill", True):
            affordable = min(_USUAL_TOKENS, max(1024, _LOGPROB_BYTES // (4 * settings.vocabulary)))
            defaults["max_num_batched_tokens"] = max(affordable, settings.arguments.get("max_num_seqs", 0))
    if settings.adapter_rank:
        defaults |= {"enable_lora": True, "max_lora_rank": settings.adapter_rank}
        # By default the output head is wrapped too, which then fails on prompt log-probabilities.
        defaults["lora_target_modules"] = list(settings.adapter_layers)
    # The files are local, and vLLM would log the token among its arguments.
    arguments = defaults | {name: value for name, value in settings.arguments.items() if name != "hf_token"}
    if complete := _complete_overrides(config, overrides, settings.window):
        arguments["hf_overrides"] = complete
    if settings.shrink:
        arguments |= _smaller_batch(arguments, settings.shrink)
    if settings.headroom and on_gpu:
        arguments |= _memory_share(arguments, settings)
    return arguments


def _check_float32(config: Any, settings: Settings) -> None:
    """Refuses float32 for the kernels that would assert on it, after minutes of loading."""
    has_delta_net = hasattr(config.get_text_config(), "linear_num_value_heads")
    if settings.adapter_rank or has_delta_net:
        part = "LoRA adapters" if settings.adapter_rank else "DeltaNet layers"
        raise InputError(
            f"vLLM cannot run {part} at float32 on a GPU.", "Add --engine-arg dtype=bfloat16, or --engine hf."
        )


def _complete_overrides(config: Any, overrides: Mapping[str, Any], window: int) -> dict[str, Any]:
    """Returns the overrides in the form that vLLM needs. `config` already has them.

    vLLM replaces RoPE's settings whole, ignores `rope_theta`, and does not stretch the window for YaRN.
    """
    text, settings = config.get_text_config(), config.to_dict()
    resolved = {}
    if changes_rope(overrides) and getattr(text, "rope_parameters", None):
        resolved["rope_parameters"] = text.rope_parameters
    if positions.uses_yarn(settings) and window > (positions.native_window(settings) or window):
        resolved["max_position_embeddings"] = positions.largest_window(settings)
    if not resolved:
        return dict(overrides)

    def without_rope(changes: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in changes.items() if name not in ROPE_NAMES}

    if text is config:
        return without_rope(overrides) | resolved
    return without_rope(overrides) | {"text_config": without_rope(overrides.get("text_config", {})) | resolved}


def _smaller_batch(arguments: Mapping[str, Any], shrink: int) -> dict[str, Any]:
    rows = max(1, (arguments.get("max_num_seqs") or _USUAL_ROWS) >> shrink)
    smaller: dict[str, Any] = {"max_num_seqs": rows}
    if arguments["enable_chunked_prefill"]:
        tokens = arguments.get("max_num_batched_tokens") or _USUAL_TOKENS
        smaller["max_num_batched_tokens"] = max(rows, tokens >> shrink)
    return smaller


def _memory_share(arguments: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """Returns the share of the GPU's memory. It never exceeds the user's, since the rest may be another program's."""
    most = settings.arguments.get("gpu_memory_utilization", _HEADROOM_STEP)
    share = arguments.get("gpu_memory_utilization", 1.0) * _HEADROOM_STEP**settings.headroom
    return {"gpu_memory_utilization": min(share, most)} if share <= 1 or "gpu_memory_utilization" in arguments else {}


def prepare_environment() -> None:
    # Inherited data-parallel settings would make this engine wait for peers.
    for name in [name for name in os.environ if name.startswith("VLLM_DP_")]:
        del os.environ[name]
    # An engine in a process of its own would outlive a killed worker, and could not be paused for a swap.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    # The engine starts in another working folder.
    if cache := os.environ.get("VLLM_CACHE_ROOT"):
        os.environ["VLLM_CACHE_ROOT"] = str(Path(cache).expanduser().absolute())
    defaults = {
        # One engine never spans nodes. Left unset, vLLM finds its address by way of a public one.
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        # On a CPU each engine would otherwise claim most of the memory, and bind itself to the same cores.
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }
    if vllm_build() == "cpu":
        defaults |= {"TORCHDYNAMO_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
