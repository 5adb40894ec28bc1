"""Loads a checkpoint's weights into a model of transformers, under whichever names they were saved."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evalsweep.tasks.errors import InputError
from evalsweep.workers.checkpoint import tensor_names
from evalsweep.workers.checkpoint.config import load_config, model_class
from evalsweep.workers.checkpoint.weights import tensor_sizes
from evalsweep.workers.engines.base import ADAPTER, Settings

_USUAL_NAME = re.compile(r"(model|transformer|gpt_neox|backbone)\.(layers|h|decoder)\.")
# Trainers save these beside a language model, and scoring text needs none of them.
_SPARE = re.compile(rf"{tensor_names.NOT_TEXT}|v_head|value_head|mtp|rotary_emb|masked_bias|attn\.bias|attention\.bias")


def load_model(folder: Path, settings: Settings, device: str, notice: Callable[[str], None] = print) -> Any:
    """Returns the model as transformers loads it, without any of our shortcuts."""
    import torch

    arguments = settings.arguments
    trusted = settings.trust_remote_code
    config = load_config(folder, arguments.get("hf_overrides", {}), trust_remote_code=trusted, strict=True)
    saved = _saved_names(folder)
    model, report = _class_for(folder, config).from_pretrained(
        folder,
        config=config,
        dtype=getattr(torch, settings.dtype),
        device_map="auto" if device == "cuda" and torch.cuda.device_count() > 1 else device,
        attn_implementation=arguments.get("attn_implementation"),
        key_mapping=_renames(saved, config, trust_remote_code=trusted) or None,
        output_loading_info=True,
        trust_remote_code=trusted,
        local_files_only=True,
        # Newer releases would otherwise fetch compiled kernels from the hub, and run them in place of their own layers.
        use_kernels=False,
    )
    tensor_names.check_known(saved, list(model.state_dict()))
    unused = sorted(name for name in report["unexpected_keys"] if not _SPARE.search(name))
    # transformers fills a missing tensor with random numbers, and only warns.
    if missing := sorted(report["missing_keys"]):
        if unused:
            raise InputError(
                f"its tensors do not have the names of transformers: it lacks {missing[0]}, and has {unused[0]}.",
                "Export it with its trainer's converter, or correct its config.json.",
            )
        raise InputError(f"its weights lack the tensor {missing[0]}.", "Save the whole model again.")
    if unused:
        notice(f"a checkpoint has {len(unused)} tensor(s) that its config.json has no use for, such as {unused[0]}.")
    if device == "cpu":
        # These may still be mapped from the files, where a trainer could overwrite them under us.
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()
    return model.eval()


def _class_for(folder: Path, config: Any) -> Any:
    """Takes the whole of a multimodal model for an adapter that was trained on it, whose config names its layers so."""
    import transformers

    adapted = tensor_sizes((folder / ADAPTER).glob("*.safetensors")) or ()
    takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if takes_images and any("language_model" in name for name in adapted):
        return transformers.AutoModelForImageTextToText
    return model_class(config)


def _saved_names(folder: Path) -> list[str]:
    import torch

    if index := next(folder.glob("*.index.json"), None):
        return list(json.loads(index.read_bytes())["weight_map"])
    if (pickled := folder / "pytorch_model.bin").exists() and not (folder / "model.safetensors").exists():
        return list(torch.load(pickled, map_location="meta", weights_only=True))
    return list(tensor_sizes(folder.glob("*.safetensors")) or ())


def _renames(saved: list[str], config: Any, *, trust_remote_code: bool) -> dict[str, str]:
    """Returns the patterns that take wrappers and an outer model's prefix off the saved names."""
    import torch

    plain = list(map(tensor_names.unwrapped, saved))
    outer = ""
    if not any(map(_USUAL_NAME.match, plain)):
        with torch.device("meta"):
            empty = model_class(config).from_config(config, trust_remote_code=trust_remote_code)
        outer = tensor_names.outer_prefix(saved, list(empty.state_dict()), empty.base_model_prefix)
    if "language_model" in outer and config.get_text_config() is not config:
        outer = ""  # transformers knows where its multimodal models keep their text model.
    renames = {}
    for name, bare in zip(saved, plain, strict=True):
        old, new = name.split("."), bare.removeprefix(outer).split(".")
        while old and new and old[-1] == new[-1]:  # What is left is the same for all tensors of a layer.
            del old[-1], new[-1]
        if old:
            renames["^" + "".join(rf"{re.escape(part)}\." for part in old)] = "".join(f"{part}." for part in new)
    # transformers applies them in order, and one may be the start of another.
    return dict(sorted(renames.items(), key=lambda pair: -len(pair[0])))
