"""Checks that weight files are whole, and that they fill the model, from their headers alone."""

import math
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from evalsweep.tasks.errors import InputError
from evalsweep.workers.checkpoint import tensor_names

UNFINISHED = "If it is still being written, use --watch. Otherwise copy or save it again."


def tensor_sizes(paths: Iterable[Path]) -> dict[str, int] | None:
    """Returns the number of values in each tensor, or None for pickled weights, which have no header to read."""
    sizes: dict[str, int] = {}
    readable = True
    for path in paths:
        try:
            if path.suffix == ".safetensors":
                sizes |= {name: size for name, (_, size) in _read_header(path).items()}
            else:
                readable = False
                _check_pickle(path)
        except OSError as error:
            raise InputError(
                f"{path} cannot be read: {error.strerror or error}.", "Check the file and its permissions."
            ) from error
    return sizes if readable else None


def values_by_dtype(path: Path) -> dict[str, int]:
    """Counts the values of a safetensors file under the format's own names for dtypes, such as BF16."""
    counts: Counter[str] = Counter()
    for dtype, size in _read_header(path).values():
        counts[dtype] += size
    return dict(counts)


def check_not_pointer(path: Path) -> None:
    with path.open("rb") as stream:
        if stream.read(8) == b"version ":
            raise InputError(f"{path} is a Git LFS pointer, not weights.", "Run `git lfs pull`.")


def _read_header(path: Path) -> dict[str, tuple[str, int]]:
    """Returns each tensor's dtype and number of values."""
    # The library reads while it holds the GIL, so on a mount that hangs it must not be the first to read.
    check_not_pointer(path)
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {name: (part.get_dtype(), math.prod(part.get_shape())) for name, part in slices.items()}
    except SafetensorError as error:
        reason = str(error).removeprefix("Error while deserializing header: ")
        raise InputError(f"{path} is incomplete or corrupt: {reason[:100]}.", UNFINISHED) from None


def _check_pickle(path: Path) -> None:
    with path.open("rb") as stream:
        legacy = stream.read(2) == b"\x80\x02"
    if not legacy and not zipfile.is_zipfile(path):
        raise InputError(f"{path} is incomplete or corrupt: it is not a PyTorch archive.", UNFINISHED)


def check_adapter(saved: Mapping[str, int] | None, needed: Mapping[str, int] | None) -> None:
    """Refuses an adapter with a tensor for a layer that its base lacks. vLLM would apply the rest, without a word."""
    if saved is None or needed is None:
        return
    if empty := [name for name, size in saved.items() if not size]:
        raise InputError(
            f"its adapter's tensor {empty[0]} is empty.", "Gather the weights from all ranks before saving them."
        )

    def layer(name: str) -> str:
        """Leaves out what depends on the class that held the layer, and on its wrappers."""
        return re.sub(r"^((base_model|model|language_model|transformer)\.)+", "", tensor_names.unwrapped(name))

    # A tied head has no parameter of its own, and image encoders are not loaded.
    layers = {layer(name).rpartition(".")[0] for name in needed} | {"lm_head"}
    for name in saved:
        adapted, is_lora, _ = layer(name).partition(".lora_")
        if is_lora and adapted not in layers and not re.search(tensor_names.NOT_TEXT, adapted):
            raise InputError(
                f"its adapter would not take effect: its base has no layer {adapted}.",
                "Name the base that it was trained on with --base, or save it from the unwrapped model.",
            )


def wrapper_of(saved: Mapping[str, int] | None, needed: Mapping[str, int] | None, prefix: str) -> str:
    """Returns the prefix that must be taken off the saved names, which only the `hf` engine does."""
    wrappers = (match[0] for name in saved or () if (match := re.search(tensor_names.WRAPPERS, name)))
    outer = tensor_names.outer_prefix(saved, needed, prefix) if saved and needed else ""
    # Both engines know where a multimodal model keeps its text model.
    return next(wrappers, "" if "language_model" in outer else outer)


def check_filled(saved: Mapping[str, int] | None, needed: Mapping[str, int] | None, prefix: str) -> None:
    """Refuses weights that lack a parameter. vLLM would leave some of those uninitialised, without a word."""
    if saved is None or needed is None:
        return
    tensor_names.check_known(saved, needed)
    outer = tensor_names.outer_prefix(saved, needed, prefix)
    spare = {
        tensor_names.unwrapped(name).removeprefix(outer).removeprefix(f"{prefix}."): size
        for name, size in saved.items()
    }
    missing = {}
    for name, size in needed.items():
        held = spare.pop(name.removeprefix(f"{prefix}."), None)
        if held is None:
            missing[name] = size
        elif held < size:
            raise InputError(
                f"its tensor {name} has {held:,} values where config.json calls for {size:,}.",
                "Save the weights and the config of one model together.",
            )
    # Loaders rename and fuse tensors, so a name that is absent proves nothing while others are left over.
    if sum(missing.values()) > sum(spare.values()):
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise InputError(f"its weights lack the tensor {next(iter(missing))}{more}.", "Save the whole model again.")
