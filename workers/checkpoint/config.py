"""Loads a model's config, with the user's `hf_overrides`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evalsweep.tasks.errors import InputError
from evalsweep.workers.devices import vllm_build

MISTRAL_CONFIG = "params.json"
ROPE_NAMES = ("rope_parameters", "rope_scaling", "rope_theta")

# These say what RoPE is for this model. The rest say how it is scaled, which an override replaces.
_KEPT_OF_ROPE = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved", "llama_4_scaling_beta")


def needs_vllm(folder: Path, *, trust_remote_code: bool) -> bool:
    """Tells whether transformers cannot read the config, which leaves vLLM's own config classes to try."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    if not (folder / "config.json").exists():
        return (folder / MISTRAL_CONFIG).exists()
    settings = json.loads((folder / "config.json").read_bytes())
    is_unknown = "model_type" in settings and settings["model_type"] not in CONFIG_MAPPING_NAMES
    return is_unknown and not (trust_remote_code and "auto_map" in settings)


def load_config(folder: Path, overrides: Mapping[str, Any], *, trust_remote_code: bool, strict: bool) -> Any:
    """Loads the config. `strict` refuses an override that it lacks, though vLLM reads some such names."""
    from transformers import AutoConfig

    if vllm_build() and needs_vllm(folder, trust_remote_code=trust_remote_code):
        from vllm.transformers_utils.config import get_config

        # Left to itself, vLLM tells Mistral's format by the weights, which the driver's folder lacks.
        config_format = "hf" if (folder / "config.json").exists() else "mistral"
        config = get_config(str(folder), trust_remote_code, config_format=config_format)
    else:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code, local_files_only=True)
    # Given to `from_pretrained`, an override of RoPE is ignored, or drops the rest of RoPE's settings.
    return type(config).from_dict(_overridden(config.to_dict(), overrides, strict)) if overrides else config


def model_class(config: Any) -> Any:
    """Returns the auto class. transformers lists Mistral 3, Qwen-VL and the like only as models of images."""
    import transformers

    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def changes_rope(overrides: Mapping[str, Any]) -> bool:
    text = overrides.get("text_config")
    return any(name in overrides or (isinstance(text, Mapping) and name in text) for name in ROPE_NAMES)


def _overridden(settings: Mapping[str, Any], overrides: Mapping[str, Any], strict: bool) -> dict[str, Any]:
    merged = dict(settings)
    for name, value in overrides.items():
        rope = merged.get("rope_parameters") or {}
        if name in ROPE_NAMES and ("rope_theta" in rope or "full_attention" in rope):
            merged["rope_parameters"] = _overridden_rope(rope, name, value)
        elif name in ROPE_NAMES and merged.get("text_config"):
            merged["text_config"] = _overridden(merged["text_config"], {name: value}, strict)
        elif strict and name not in settings:
            raise InputError(f"its config has no setting {name}.", "Correct the name in hf_overrides.")
        elif isinstance(value, Mapping) and isinstance(merged.get(name), Mapping):
            merged[name] = _overridden(merged[name], value, strict)
        else:
            merged[name] = value
    return merged


def _overridden_rope(rope: dict[str, Any], name: str, value: Any) -> dict[str, Any]:
    if "full_attention" in rope:
        if isinstance(value, Mapping) and value.keys() <= rope.keys():
            return rope | {kind: (rope[kind] or {}) | changed for kind, changed in value.items()}
        # As in Gemma 3's own config, a setting that names no kind of layer leaves the sliding ones alone.
        return rope | {"full_attention": _overridden_rope(rope["full_attention"], name, value)}
    if name == "rope_theta":
        return rope | {name: value}
    return {key: rope[key] for key in _KEPT_OF_ROPE if key in rope} | dict(value or {"rope_type": "default"})
