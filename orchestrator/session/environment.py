"""Gives a session's process an environment in which it is no part of the training job."""

import os
import re
from collections.abc import Sequence

from evalsweep.tasks.errors import InputError

Devices = int | str | Sequence[int | str]

# With these, transformers and vLLM would join the trainer's process group, and a tracker would write to its run.
_OF_TRAINER = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|NODE_|CROSS_)?(RANK|WORLD_SIZE)|(LOCAL|CROSS)_SIZE|ROLE_NAME|MASTER_(ADDR|PORT)"
    r"|(TORCHELASTIC|ACCELERATE|FSDP|PARALLELISM_CONFIG|PET|OMPI_COMM_WORLD|MV2_COMM_WORLD|PMI|PMIX)_.*"
    r"|WANDB_(SERVICE|RUN_ID|NAME|RESUME|SWEEP_ID)|MLFLOW_RUN_ID|HIP_VISIBLE_DEVICES"
)
_GPU = re.compile(r"(\d+|(?:GPU|MIG)-[\w/-]+)")


def changes(devices: Devices | None) -> dict[str, str | None]:
    """Returns the variables to set, with None for those to remove."""
    changed: dict[str, str | None] = {name: None for name in os.environ if _OF_TRAINER.fullmatch(name)}
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun sets this itself.
        changed["OMP_NUM_THREADS"] = None
    return changed | {"CUDA_VISIBLE_DEVICES": ",".join(_gpus(devices))}


def _gpus(devices: Devices | None) -> list[str]:
    if devices is None or devices == "cpu":
        return []
    parts = devices if isinstance(devices, Sequence) and not isinstance(devices, str) else str(devices).split(",")
    matches = [_GPU.fullmatch(str(part).strip()) for part in parts]
    if not all(matches):
        raise InputError(
            f"devices cannot be {devices!r}.", 'Give GPUs as nvidia-smi numbers them, as [6, 7], or "cpu".'
        )
    return list(dict.fromkeys(match[1] for match in matches if match))
