"""Walks a folder for what trainers have saved in it."""

import fnmatch
import re
from collections.abc import Sequence

from evalsweep.orchestrator.checkpoints import distributed, locations, numbering, single_files
from evalsweep.orchestrator.checkpoints.locations import Location
from evalsweep.tasks.errors import InputError

DEPTH = 4

Hit = tuple[Location, distributed.Format | None]
"""A search finds a path, and for a checkpoint that must be converted its format."""

_STEP = re.compile(r"(?:checkpoint|ckpt|chkpt|global_step|step|iter|iteration)[-_=]?\d{1,15}(?:[-_]hf)?", re.IGNORECASE)
_ENDING = re.compile(r"(?:checkpoint[-_])?(?:final|last|latest|best|epoch[-_=]?\d+)(?:[-_](?:model|checkpoint))?", re.I)
_DRAFT = re.compile(r"^(\.|tmp)|[-_.](tmp|temp|partial|incomplete)$")
# Reinforcement learning saves these beside the model that it trains.
_HELPER = re.compile(r"(critic|ref|reference|reward|value)([-_](model|policy))?", re.IGNORECASE)


def is_step(name: str) -> bool:
    """Tells whether the name is a step and nothing else, as `checkpoint-500` is."""
    return bool(_STEP.fullmatch(name))


def is_ending(name: str) -> bool:
    """Tells whether the name is one such as `final`, `best` or `epoch_3`."""
    return bool(_ENDING.fullmatch(name))


def search(folder: Location, depth: int, pattern: str | None = None) -> list[Hit]:
    """Returns the checkpoints in the folder and up to `depth` levels below. `pattern` is the user's, for steps."""
    try:
        entries = locations.entries(folder)
    except OSError:
        return [(folder, None)]  # Reading its files will report why.
    names = list(entries)
    children = [folder / name for name, is_dir in entries.items() if depth and is_dir and not _DRAFT.search(name)]
    if "actor" in names or numbering.read(folder.name, pattern).counts:
        children = [child for child in children if not _HELPER.fullmatch(child.name)]
    # verl saves the adapter apart. The weights beside it are only its base.
    if (folder / "lora_adapter" / "adapter_config.json").exists():
        return [(folder / "lora_adapter", None)]
    if _is_loadable(names):
        # Trainers save the final model in the run's own folder, beside the earlier checkpoints. DeepSpeed saves its
        # optimizer's state inside a checkpoint, under the name of a step.
        children = [child for child in children if _holds_checkpoints(child.name, pattern)]
        below = _search_all(children, depth - 1, pattern)
        if is_step(folder.name) or "latest" in names:
            below = [(path, saved_as) for path, saved_as in below if not saved_as]
        return [(folder, None), *below]
    if saved_as := distributed.recognise(names):
        return [(export, None) for export in _loadable_within(folder)] or [(folder, saved_as)]
    below = _search_all(children, depth - 1, pattern)
    if all(path.is_file() for path, _ in below):
        below += [(folder / name, None) for name in names if single_files.is_model(name)]
    if not below and depth:
        files = (name for name in names if distributed.is_lightning(name) and numbering.read(name, pattern).counts)
        below = [(folder / name, distributed.LIGHTNING) for name in files]
    # What is meant to be a checkpoint is reported as broken, not passed over.
    meant = is_step(folder.name) and names != ["data.pt"]  # verl leaves that behind when it deletes a checkpoint.
    if not below and (meant or any(map(_is_weights, names)) or (depth == DEPTH and "config.json" in names)):
        return [(folder, None)]
    return below


def _search_all(folders: Sequence[Location], depth: int, pattern: str | None) -> list[Hit]:
    locations.list_ahead(folders)
    return [hit for folder in folders for hit in search(folder, depth, pattern)]


def subfolders(folder: Location) -> list[str]:
    """Returns the names in a folder that could be checkpoints."""
    entries = ((name, is_dir) for name, is_dir in _readable_entries(folder).items() if not _DRAFT.search(name))
    return [name for name, is_dir in entries if is_dir or distributed.is_lightning(name)]


def _readable_entries(folder: Location) -> dict[str, bool]:
    try:
        return locations.entries(folder)
    except OSError:
        return {}


def _loadable_within(folder: Location) -> list[Location]:
    """Returns the models that lie one level down, such as a trainer's own export of its shards."""
    children = (folder / name for name in sorted(subfolders(folder)) if not _HELPER.fullmatch(name))
    return [child for child in children if _is_loadable(list(_readable_entries(child)))]


def holds_weights(path: str) -> bool:
    """Returns False for a folder that is gone, and for what a deletion has left of one."""
    place = locations.parse(path)
    try:
        if not (names := _readable_entries(place)):
            return place.is_file()
    except InputError:
        return True  # A bucket that cannot be reached just now has lost nothing.
    except OSError:
        return False
    return any(map(_is_weights, names)) or distributed.recognise(names) is not None


def _holds_checkpoints(name: str, pattern: str | None) -> bool:
    return bool(numbering.read(name, pattern).counts) or is_ending(name) or name == "checkpoints"


def _is_loadable(names: Sequence[str]) -> bool:
    has_config = "config.json" in names or "adapter_config.json" in names
    is_mistral = "params.json" in names and any(fnmatch.filter(names, "consolidated*.safetensors"))
    return is_mistral or (has_config and any(map(_is_weights, names)))


def _is_weights(name: str) -> bool:
    return bool(
        re.fullmatch(r".*\.safetensors(\.index\.json)?|(pytorch|adapter)_model(?!_fsdp).*\.bin(\.index\.json)?", name)
    )
