"""Says what becomes of each flag of lm-eval 0.4.13, and of each `hf` and `vllm` model argument.

A test checks the table against lm-eval's own parser and model classes. A model argument that is not listed goes to the
engine, which refuses one that it does not know.
"""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Treatment:
    kind: Literal["honoured", "passed over", "refused"]
    text: str = ""
    """It says why it is passed over, or what to do when it is refused."""
    harmless: tuple[Any, ...] = ()
    """These values ask for what evalsweep does anyway, and are taken without a word."""


def _passed(reason: str, *harmless: Any) -> Treatment:
    return Treatment("passed over", reason, harmless)


def _refused(remedy: str, *harmless: Any) -> Treatment:
    return Treatment("refused", remedy, harmless)


USE_LM_EVAL = "Leave it out, or use lm-eval itself."
_HONOURED = Treatment("honoured")
_CACHED = _passed("the store keeps every prompt and response")
_BATCHED = _passed("the engine sizes its own batches")
_TRACKED = _passed("`evalsweep export --to wandb:PROJECT` sends the scores")
_PLACED = _passed("transformers places the layers")
_QUANTISED = _refused("Save the quantised model with transformers, and name that as pretrained.", False)

FLAGS = {
    **dict.fromkeys(("config", "tasks", "model", "model_args", "include_path", "metadata"), _HONOURED),
    **dict.fromkeys(("limit", "num_fewshot", "gen_kwargs", "seed", "batch_size", "device"), _HONOURED),
    **dict.fromkeys(("apply_chat_template", "fewshot_as_multiturn", "system_instruction"), _HONOURED),
    **dict.fromkeys(("output_path", "log_samples", "trust_remote_code", "confirm_run_unsafe_code"), _HONOURED),
    "use_cache": _CACHED,
    "cache_requests": _CACHED,
    "max_batch_size": _BATCHED,
    "verbosity": _passed("the libraries' output goes to the store's logs"),
    "write_out": _passed("`evalsweep samples` shows the prompts", False),
    "show_config": _passed("`evalsweep scores --format json` shows the settings", False),
    "check_integrity": _passed("it runs the tests of lm-eval's repository", False),
    "wandb_args": _TRACKED,
    "wandb_config_args": _TRACKED,
    "trackio_args": _passed("nothing is sent to Trackio"),
    "hf_hub_log_args": _passed("nothing is pushed to the hub"),
    "samples": _refused("Take the first samples with --limit, or use lm-eval itself."),
    "predict_only": _refused("Use --log_samples in its place, which also scores the responses.", False),
}

_BOTH = {
    **dict.fromkeys(("pretrained", "revision", "tokenizer", "dtype", "max_length", "add_bos_token"), _HONOURED),
    **dict.fromkeys(("trust_remote_code", "batch_size", "think_end_token", "enable_thinking"), _HONOURED),
    "chat_template_args": _HONOURED,
    "max_batch_size": _BATCHED,
    "prefix_token_id": _refused(USE_LM_EVAL),
    "low_cpu_mem_usage": _passed("weights are loaded straight onto their device"),
    "cache_dir": _passed("HF_HOME says where the hub's files are kept"),
    "token": _passed("HF_TOKEN gives the hub's token"),
    "swap_space": _passed("vLLM no longer has it"),
    "logits_cache": _passed("shared prefixes are always computed once", True),
}

MODEL_ARGUMENTS = {
    "hf": {
        **_BOTH,
        **dict.fromkeys(("device", "subfolder", "peft", "parallelize", "tp_plan", "device_map"), _HONOURED),
        **dict.fromkeys(("max_memory_per_gpu", "max_cpu_memory", "offload_folder", "device_map_option"), _PLACED),
        **dict.fromkeys(("autogptq", "gptqmodel", "gptq_use_triton", "load_in_4bit", "load_in_8bit"), _QUANTISED),
        "use_fast_tokenizer": _passed("transformers 5 has one tokenizer for each model", True),
        "backend": _refused("evalsweep runs decoder-only models. Use lm-eval itself.", "default", "causal"),
        "truncation": _refused("Leave it out. Long prompts are then cut on the left, as lm-eval cuts them.", False),
        "softmax_dtype": _refused("Leave it out. The softmax is taken at float32.", "float32", "float"),
        "mixed_precision_dtype": _refused("Give dtype in its place."),
        "delta": _refused("Add the delta to the weights, and name the result as pretrained."),
        "gguf_file": _refused("Run the file on llama.cpp, with `evalsweep run -c FILE.gguf`."),
    },
    "vllm": {
        **_BOTH,
        **dict.fromkeys(("tokenizer_mode", "tokenizer_revision", "max_model_len", "max_gen_toks", "seed"), _HONOURED),
        **dict.fromkeys(("tensor_parallel_size", "data_parallel_size", "quantization"), _HONOURED),
        **dict.fromkeys(("lora_local_path", "max_lora_rank"), _HONOURED),
        "device": _passed("CUDA_VISIBLE_DEVICES chooses vLLM's GPUs"),
        "truncation_side": _refused("Leave it out. Long prompts are then cut on the left.", "left"),
    },
}
