"""Recognises checkpoints in the formats of trainers, such as FSDP's shards, which must be converted to be loaded."""

import contextlib
import fnmatch
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from evalsweep.tasks.errors import InputError
from evalsweep.workers.checkpoint.tensor_names import CONVERT_REMEDY, TORCHTITAN, trainer_of
from evalsweep.workers.storage import addresses


class Format(NamedTuple):
    name: str
    signs: tuple[str, ...]
    """A folder of this format has an entry that matches each of these."""
    command: str | None = None
    """This converts it, if one command is known to."""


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
    Format("OLMo-core", ("model_and_optim",)),
    Format("OLMo", ("config.yaml", "model.pt")),
    Format("OLMo", ("config.yaml", "rank0.pt")),
    Format("LitGPT", ("lit_model.pth",)),
    Format("Meta", ("params.json", "consolidated.*.pth")),
)
LIGHTNING = Format("Lightning", ())
_TORCHTITAN = (
    "python torchtitan/scripts/checkpoint_conversion/convert_to_hf.py {src} {dst} "
    "--model_name NAME --model_flavor FLAVOR --hf_assets_path BASE"
)


def is_lightning(name: str) -> bool:
    return name.endswith(".ckpt") and not name.startswith(".")


def recognise(names: Collection[str]) -> Format | None:
    """Returns the format of a folder that has these names in it, and no loadable weights."""
    return next(
        (candidate for candidate in _FORMATS if all(fnmatch.filter(names, sign) for sign in candidate.signs)), None
    )


def needs_converting(path: str, saved_as: Format) -> InputError:
    if addresses.is_address(path):
        return InputError(
            f"{path} is in the format of {saved_as.name}, which no engine loads, and --convert reads only from a disk.",
            "Upload a Hugging Face export of it, or copy it to a disk.",
        )
    if saved_as.name == "FSDP" and (trainer := _trainer_of_shards(Path(path))):
        # Merging the shards would keep those names.
        return InputError(
            f"{path} is a distributed checkpoint whose tensors have the names of {trainer}, not of transformers.",
            f"Convert it with --convert '{_TORCHTITAN}'" if trainer == TORCHTITAN else CONVERT_REMEDY,
        )
    if not saved_as.command:
        return InputError(f"{path} is in the format of {saved_as.name}, which no engine loads.", CONVERT_REMEDY)
    return InputError(
        f"{path} is a distributed checkpoint of {saved_as.name}, which no engine loads.",
        f"Convert it with --convert '{saved_as.command}'",
    )


def _trainer_of_shards(folder: Path) -> str | None:
    """Looks for tensors' names in the bytes of `.metadata`, since unpickling it would run what it holds."""
    with contextlib.suppress(OSError), (folder / ".metadata").open("rb") as metadata:
        return trainer_of([metadata.read(16 << 20).decode("latin-1")])
    return None
