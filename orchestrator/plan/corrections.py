"""Finds the settings under which version 0.1 gave wrong scores. Each moves the engine key of that case alone."""

from collections.abc import Collection, Mapping
from typing import Any

ROPE_OVERRIDES, TEKKEN = "rope_overrides", "tekken"

EXPLANATIONS = {
    ROPE_OVERRIDES: "lost part of RoPE's settings under these hf_overrides on vLLM",
    TEKKEN: "could read this tokenizer's tekken.json without its special tokens",
}

_MISTRAL_TYPES = ("ministral", "mistral", "mixtral", "pixtral", "voxtral")
_VLLM_THETAS = {"qwen2": 1_000_000, "qwen3": 1_000_000}
_USUAL_THETA = 10_000


def misread_tekken(tokenizer_files: Collection[str], model_type: str) -> bool:
    is_only_vocabulary = "tokenizer.json" not in tokenizer_files
    return "tekken.json" in tokenizer_files and (is_only_vocabulary or model_type.startswith(_MISTRAL_TYPES))


def rope_survived(saved: Any, overrides: Mapping[str, Any], meant: Any) -> bool:
    """Tells whether vLLM, given the overrides as they are, came to the RoPE settings that they mean.

    `saved` is the checkpoint's config, and `meant` that config with the overrides.
    """
    text = saved.get_text_config()
    reached = getattr(text, "rope_parameters", None) or {}
    for name in ("rope_scaling", "rope_parameters"):
        if text is not saved:  # Within a nested config vLLM merges them.
            reached = reached | (overrides.get("text_config", {}).get(name) or {})
        elif name in overrides:
            reached = {"rope_theta": _VLLM_THETAS.get(text.model_type, _USUAL_THETA)} | (overrides[name] or {})
    wanted = getattr(meant.get_text_config(), "rope_parameters", None) or {}
    reached = {"partial_rotary_factor": 1, "rope_type": "default"} | reached
    return all(reached.get(name) == value for name, value in wanted.items())
