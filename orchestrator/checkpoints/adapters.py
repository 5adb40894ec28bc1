"""Reads what an adapter's config says of its base, and of how it can be loaded."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.checkpoints import locations
from evalsweep.orchestrator.checkpoints.discovery import Checkpoint, absolute, hub_reference
from evalsweep.orchestrator.checkpoints.locations import Location
from evalsweep.tasks.errors import InputError
from evalsweep.workers.checkpoint import heads
from evalsweep.workers.checkpoint.files import File
from evalsweep.workers.checkpoint.tensor_names import unwrapped
from evalsweep.workers.checkpoint.weights import tensor_sizes
from evalsweep.workers.engines.base import ADAPTER
from evalsweep.workers.storage.client import Denied

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
NO_BASE = "none"
"""As `--base`, this says that an adapter is merged into the weights beside it."""

# vLLM's sizes. Rounding up lets adapters of different ranks share one engine.
_RANKS = (16, 32, 64, 128, 256, 320, 512)
# vLLM applies an adapter of the output head to the wrong rows when it scores a prompt.
_ENDS = re.compile(r"lm_head|embed|\bw[tp]e\b")
_OF_THE_PROMPT = ("activated LoRA", "XLORA", "POLY")
_USUAL_LAYERS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_EXTRAS = ("modules_to_save", "use_dora", "lora_bias", "layer_replication", "trainable_token_indices", "use_qalora")


@dataclass(frozen=True, slots=True)
class Adapter:
    files: dict[str, File]
    """The keys are their names in the engine's folder."""
    rank: int
    """It is rounded up to one of vLLM's sizes."""
    is_plain: bool
    """A plain adapter only adds low-rank products to inner layers. Only the `hf` engine loads any other kind."""
    tensors: dict[str, int] | None
    targets: list[str]
    """It adapts these layers, as far as they are known."""

    @property
    def layers(self) -> tuple[str, ...]:
        """Returns the kinds of layer to leave room on. With the usual ones, other adapters fit the same engine."""
        return tuple(sorted({*_USUAL_LAYERS, *(name.rpartition(".")[2] for name in self.targets)}))


def read_adapter(where: str, files: Mapping[str, File], config: Mapping[str, Any]) -> Adapter:
    kind = "activated LoRA" if config.get("alora_invocation_tokens") else config.get("peft_type", "LORA")
    if config.get("task_type") not in (None, "CAUSAL_LM", "FEATURE_EXTRACTION"):
        raise InputError(
            f"{where} is not an adapter of a causal model ({config.get('task_type')}).",
            "evalsweep scores only models that write text; leave it out.",
        )
    if config.get("num_virtual_tokens") or kind in _OF_THE_PROMPT:
        raise InputError(
            f"{where} is an adapter that works on the prompt ({kind}), which no engine applies.",
            "Serve it yourself, and use --engine server.",
        )
    if (name := next((name for name in WEIGHTS if name in files), None)) is None:
        raise InputError(
            f"{where} is incomplete: {WEIGHTS[0]} is missing.", "If it is still being written, use --watch."
        )
    ranks = [config.get("r", 8), *(config.get("rank_pattern") or {}).values()]
    ranks = ranks if kind == "LORA" else [1]
    if not all(type(rank) is int and rank > 0 for rank in ranks):
        raise InputError(f"{where}/{CONFIG} has a rank that is not a whole number above 0.", "Save the adapter again.")
    tensors = None  # A pickle has no header, so it is not worth fetching from a bucket.
    if name == WEIGHTS[0] or not files[name].object:
        with heads.readable([files[name]]) as paths:
            tensors = tensor_sizes(paths)
    named = config.get("target_modules") or []
    modules = named if type(named) is list else [named]
    targets = [str(target).partition(".lora_")[0] for target in tensors or modules]
    is_plain = (
        kind == "LORA"
        and not any(config.get(extra) for extra in _EXTRAS)
        and all(re.fullmatch(r"[\w.]+", target) and not _ENDS.search(target) for target in targets)
        and config.get("bias", "none") == "none"
        and config.get("init_lora_weights", True) in (True, False, "gaussian", "eva", "orthogonal")
        and all(".lora_" in tensor and unwrapped(tensor) == tensor for tensor in tensors or ())
        # vLLM skips the layers of an adapter that was trained without the model's head, or under other names.
        and not any(tensor.startswith("base_model.model.layers.") for tensor in tensors or ())
    )
    rank = next((size for size in _RANKS if size >= max(ranks)), max(ranks))
    if config.get("layer_replication"):  # It has layers that its base lacks.
        tensors = None
    return Adapter({f"{ADAPTER}/{file}": files[file] for file in (CONFIG, name)}, rank, is_plain, tensors, targets)


def find_base(checkpoint: Checkpoint, config: Mapping[str, Any]) -> str:
    """Returns the folder or hub id of the adapter's base."""
    base = checkpoint.spec.base or str(config.get("base_model_name_or_path") or "")
    if hub_reference(base) and ("@" in base or not Path(base).parent.is_dir()):
        revision = None if checkpoint.spec.base else config.get("revision")
        return f"{base}@{revision}" if revision else base
    places = {absolute(base)} if absolute(base).is_dir() else set()
    if not (places or checkpoint.spec.base):
        # The config's path is relative to where the trainer ran, which is most often above what it saved. A folder
        # that holds the adapter is the trainer's output, which may have the same name.
        own = locations.parse(checkpoint.path)
        is_relative = locations.is_located(checkpoint.path) and not locations.is_located(base)
        above = (folder / base for folder in own.parents if is_relative)
        above = (place for place in above if place.parts[:1] == own.parts[:1])  # Other buckets are not ours to guess.
        places = {place for place in map(_folder, above) if place and not locations.is_within(own, place)}
    if not base or len(places) != 1:
        raise InputError(
            f"{checkpoint.path} is an adapter, and its base '{base}' is not a folder here.",
            "Name the base's folder or hub id with --base.",
        )
    return str(places.pop())


def _folder(path: Location) -> Location | None:
    """Returns the path without its `..`, if it is a folder that may be read."""
    if isinstance(path, Path):
        return absolute(str(path)) if absolute(str(path)).is_dir() else None
    with contextlib.suppress(Denied):
        return path if path.is_dir() else None
    return None


def is_merged(checkpoint: Checkpoint, files: Mapping[str, File], config: Mapping[str, Any]) -> bool:
    """Tells whether to load the whole weights that lie beside an adapter's config, and not the adapter on a base."""
    if checkpoint.spec.base:
        return checkpoint.spec.base == NO_BASE or not files.keys() & set(WEIGHTS)
    # torchtune saves the merged model, and the adapter both in peft's format and in its own.
    if not files.keys() & set(WEIGHTS) or "adapter_model.pt" in files:
        return True
    # The weights may be the base or the merged model. Either way, the adapter on a base that lies elsewhere is right.
    with contextlib.suppress(InputError):
        if Path(find_base(checkpoint, config)).resolve() != Path(checkpoint.path).resolve():
            return False
    raise InputError(
        f"{checkpoint.path} holds both a model and an adapter, and no other base is at hand.",
        f"If the model has the adapter merged in, add --base {NO_BASE}. If not, add --base {checkpoint.path}",
    )
