"""Recognises the distributed checkpoints of FSDP, DeepSpeed and Megatron, which must be converted to be loaded."""

import fnmatch
from collections.abc import Collection
from typing import NamedTuple

from evalsweep.tasks.errors import InputError


class Format(NamedTuple):
    name: str
    signs: tuple[str, ...]
    """A folder of this format has an entry that matches each of these."""
    command: str


_VERL = "python -m verl.model_merger merge --backend %s --local_dir {src} --target_dir {dst}"
_BRIDGE = (
    "python Megatron-Bridge/examples/conversion/convert_checkpoints.py export "
    "--hf-model BASE --megatron-path {src} --hf-path {dst}"
)
_ZERO = "python -m deepspeed.utils.zero_to_fp32 %s {dst} --safe_serialization"
_FORMATS = (
    Format("FSDP", ("model_world_size_*_rank_*.pt",), _VERL % "fsdp"),
    Format("FSDP", ("pytorch_model_fsdp_0",), "accelerate merge-weights {src}/pytorch_model_fsdp_0 {dst}"),
    Format("DeepSpeed", ("zero_to_fp32.py", "global_step*", "trainer_state.json"), _ZERO % "{src}"),
    Format("DeepSpeed", ("*_model_states.pt",), _ZERO % "{src}/.." + " --tag {name}"),
    Format("Megatron", ("dist_ckpt",), _VERL % "megatron"),
    Format("Megatron", ("mp_rank_[0-9][0-9]*",), _BRIDGE),
    Format("Megatron", ("*.distcp", "metadata.json"), _BRIDGE),
    Format("FSDP", ("*.distcp",), "accelerate merge-weights {src} {dst}"),
)


def recognise(names: Collection[str]) -> Format | None:
    """Returns the format of a folder that has these names in it, and no loadable weights."""
    return next(
        (candidate for candidate in _FORMATS if all(fnmatch.filter(names, sign) for sign in candidate.signs)), None
    )


def needs_converting(path: str, saved_as: Format) -> InputError:
    return InputError(
        f"{path} is a distributed checkpoint of {saved_as.name}, which no engine loads.",
        f"Convert it with --convert '{saved_as.command}'",
    )
