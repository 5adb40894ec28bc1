"""Reads what a model's config says about the positions that it can take."""

from collections.abc import Mapping
from typing import Any

_LENGTHS = ("n_positions", "max_position_embeddings", "n_ctx", "max_seq_len", "seq_length", "max_sequence_length")


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get("text_config") or config


def _scalings(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns the RoPE settings: one set, or one per type of layer."""
    config = _text_config(config)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return [value for value in rope.values() if isinstance(value, Mapping)] or [rope]


def _kind(scaling: Mapping[str, Any]) -> object:
    return scaling.get("rope_type") or scaling.get("type")


def depends_on_window(config: Mapping[str, Any]) -> bool:
    """Tells whether the window changes the numbers even for a short prompt."""
    # vLLM turns on Llama 4's attention temperature by the window.
    if str(config.get("model_type")).startswith("llama4"):
        return True
    return any(_kind(scaling) in ("dynamic", "longrope", "su") for scaling in _scalings(config))


def uses_yarn(config: Mapping[str, Any]) -> bool:
    return any(_kind(scaling) == "yarn" for scaling in _scalings(config))


def native_window(config: Mapping[str, Any]) -> int | None:
    config = _text_config(config)
    return next((int(config[name]) for name in _LENGTHS if config.get(name)), None)


def largest_window(config: Mapping[str, Any]) -> int | None:
    """Returns the most that `max_model_len` may be, or None if the config sets no bound."""
    if (window := native_window(config)) is None:
        return None
    stretching = [scaling for scaling in _scalings(config) if _kind(scaling) in ("linear", "dynamic", "yarn")]
    stretched = [(s.get("original_max_position_embeddings") or window) * (s.get("factor") or 1) for s in stretching]
    return int(max([window, *stretched]))


def attends_to_all(config: Mapping[str, Any], window: int) -> bool:
    """Tells whether, within this window, every layer is attention over all earlier tokens."""
    config = _text_config(config)
    spans = [
        config.get(name) for name in ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size")
    ]
    kinds = set(config.get("layer_types") or ())
    if kinds == {"full_attention"}:
        return True
    is_attention = kinds <= {"full_attention", "sliding_attention", "chunked_attention"}
    return is_attention and all(span is None or (isinstance(span, int) and span >= window) for span in spans)
