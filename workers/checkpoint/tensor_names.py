"""Reads the names of saved tensors, which often are not quite those of the model that is to take them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from evalsweep.tasks.errors import InputError

CONVERT_REMEDY = "Export it as a Hugging Face folder, or have that done with --convert 'COMMAND {src} {dst}'."
TORCHTITAN = "torchtitan or Meta's Llama"

WRAPPERS = r"(?:^module\.|(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.)+"
"""DistributedDataParallel, torch.compile, FSDP and activation checkpointing put these into names."""

NOT_TEXT = r"visual|vision|audio|multi_modal|mm_projector"
"""No text passes through the layers that have these in their names."""

_TRAINERS = {
    TORCHTITAN: r"layers\.\d+\.attention\.w[qo]\.",
    "torchtune": r"layers\.\d+\.sa_norm\.scale",
    "Megatron": r"self_attention\.linear_qkv\.",
    "OLMo": r"blocks\.\d+\.(att_proj|attention\.w_q)\.",
    "LitGPT": r"transformer\.h\.\d+\.norm_1\.",
}
_LONGEST_PREFIX = 4


def unwrapped(name: str) -> str:
    return re.sub(WRAPPERS, "", name)


def trainer_of(names: Iterable[str]) -> str | None:
    """Returns the trainer that names tensors so, if it is one whose names are known."""
    text = unwrapped("\n".join(names))
    return next((trainer for trainer, sign in _TRAINERS.items() if re.search(sign, text)), None)


def outer_prefix(saved: Collection[str], needed: Collection[str], base: str) -> str:
    """Returns what the saved names begin with, if the model was saved as a part of another, such as `policy.`.

    `base` is the prefix that transformers adds or removes by itself. Raises `InputError` if there are several models.
    """
    wanted = {name.removeprefix(f"{base}.") for name in needed}
    matches: Counter[str] = Counter()
    for parts in (unwrapped(name).split(".") for name in saved):
        for length in range(min(_LONGEST_PREFIX + 1, len(parts))):
            if ".".join(parts[length:]).removeprefix(f"{base}.") in wanted:
                matches["".join(f"{part}." for part in parts[:length])] += 1
                break
    # A tied head, or an encoder of images, accounts for a few.
    prefixes = [prefix for prefix, count in matches.most_common() if 2 * count > max(matches.values())]
    if not prefixes or "" in prefixes:
        return ""
    if prefixes[1:]:
        raise InputError(
            f"its weights hold several models, under {prefixes[0]} and {prefixes[1]}", "Save the one to evaluate alone."
        )
    return prefixes[0]


def check_known(saved: Collection[str], needed: Collection[str]) -> None:
    """Refuses a trainer's own names, and an adapter's layers that were saved within the model."""
    # Renaming would not do: trainers also order and fuse the values differently.
    if (trainer := trainer_of(saved)) and not trainer_of(needed):
        example = next(name for name in saved if trainer_of([name]))
        raise InputError(
            f"its tensors have the names of {trainer}, such as {example}, and not those of transformers.",
            "Export it with that trainer's converter, which --convert can run on its shards.",
        )
    if not any(".lora_" in name for name in needed) and (adapted := [name for name in saved if ".lora_A." in name]):
        raise InputError(
            f"its weights hold an adapter that is not merged, such as {adapted[0]}.",
            "Save it with peft's `save_pretrained`, or after `merge_and_unload`.",
        )
