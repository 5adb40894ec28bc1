"""Finds the checkpoints that a sweep names, and gives each its model, name and step."""

import contextlib
import dataclasses
import fnmatch
import glob
import os
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from evalsweep.orchestrator.checkpoints import distributed, hub, single_files
from evalsweep.orchestrator.sweep.spec import CheckpointSpec
from evalsweep.orchestrator.text import label
from evalsweep.tasks.errors import InputError
from evalsweep.workers.engines.base import Kind

_STEP = re.compile(r"(?:(?:checkpoint|ckpt|chkpt|global_step|step|iter|iteration)[-_=]?)?(\d{1,15})(?:[-_]hf)?", re.I)
_STAGE = re.compile(r"(?:checkpoint[-_])?(?:final|last|latest|best|epoch[-_=]?\d+)(?:[-_](?:model|checkpoint))?", re.I)
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\S+))?")
_GENERIC = {"actor", "checkpoint", "checkpoints", "ckpt", "ckpts", "hf", "hf_model", "huggingface", "lora_adapter"}
_GENERIC |= {"model", "models", "out", "output", "output_dir", "outputs", "results", "runs", "saves", "snapshots"}
_GENERIC |= {"trainer_output"}
_DRAFT = re.compile(r"[-_.](tmp|temp|partial|incomplete)$")
_PART = re.compile(
    r"(\.(safetensors|gguf|irpa|bin|pt|distcp|metadata|json|jinja|model|tiktoken|py)|(merges|vocab)\.txt)$"
)
_DEPTH = 4

_Hit = tuple[Path, distributed.Format | None]
"""A search finds a path, and for a distributed checkpoint its format."""


@dataclass(frozen=True, slots=True)
class Checkpoint:
    model: str
    name: str
    step: int | None
    path: str
    """It is an absolute folder or file, `org/name@revision`, or a label."""
    origin: str
    """This folder or repository gives the model its name."""
    spec: CheckpointSpec
    distributed_format: distributed.Format | None = None
    """A distributed checkpoint has this, and must be converted before it can be loaded."""
    copy: str | None = None
    """A staged or converted copy is read in its place."""
    is_staged: bool = False
    """A staged copy is removed when the checkpoint is done."""

    @property
    def label(self) -> str:
        return label(self.model, self.name, self.step)

    @property
    def kind(self) -> Kind:
        if not self.path.startswith("/"):
            return "label" if self.spec.engine == "server" else "folder"
        if not single_files.is_single(self.path):
            return "folder"
        return "gguf" if self.path.lower().endswith(".gguf") else "irpa"

    @property
    def folder(self) -> str:
        """Returns the folder that holds its files."""
        return self.path if self.kind in ("folder", "label") else str(Path(self.path).parent)

    def place(self) -> tuple[str, bool, int, str]:
        """Returns a key that sorts by model and step."""
        return self.model, self.step is None, self.step or 0, self.name


def absolute(path: str) -> Path:
    """Makes the path absolute without following links: a checkpoint is named as the user knows it."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


class NothingThere(InputError):
    """No checkpoint can be found yet. A watch waits, and looks again."""


def hub_reference(text: str) -> tuple[str, str] | None:
    """Returns the repository and revision, if this is a hub id and not a path."""
    match = _HUB_ID.fullmatch(text)
    if not match or Path(text).exists():
        return None
    if not match["revision"] and text.partition("/")[0] in _GENERIC:  # `runs/math`, before a trainer has made it.
        return None
    return match["repo"], match["revision"] or "main"


def is_pattern(revision: str) -> bool:
    return bool(set(revision) & set("*?["))


def discover(spec: CheckpointSpec, notice: Callable[[str], None] = warnings.warn) -> list[Checkpoint]:
    """Returns the checkpoints that one entry of a sweep names, in the order of their steps."""
    if spec.engine == "server" and _is_label(spec.path):
        return [_labelled(spec)]
    reference = None if single_files.is_single(spec.path) else hub_reference(spec.path)
    checkpoints = _on_hub(*reference, spec, notice) if reference else _on_disk(spec)
    return sorted(checkpoints, key=Checkpoint.place)


def _is_label(text: str) -> bool:
    """Tells a label from a path. What looks like a mistyped path is none, or its results would pass for the files'."""
    is_path = text.startswith(("/", ".", "~")) or is_pattern(text) or single_files.is_single(text)
    return not (is_path or Path(text).exists() or ("/" in text and Path(text.partition("/")[0]).is_dir()))


def _labelled(spec: CheckpointSpec) -> Checkpoint:
    model, _, name = spec.path.partition("@")
    step = _STEP.fullmatch(name)
    return Checkpoint(spec.model or model, name or model, int(step[1]) if step else None, spec.path, model, spec)


def _on_hub(repo: str, revision: str, spec: CheckpointSpec, notice: Callable[[str], None]) -> list[Checkpoint]:
    # Beside a folder `runs`, `runs/typo` is a mistyped path, and its name is not for the hub to see.
    if "@" not in spec.path and Path(repo).parent.is_dir():
        raise NothingThere(f"the checkpoint {repo} does not exist.", f"Check the path. For the hub, write {repo}@main.")
    revisions = fnmatch.filter(hub.list_revisions(repo, notice), revision) if is_pattern(revision) else [revision]
    if not revisions:
        raise NothingThere(f"no branch or tag of {repo} matches '{revision}'.", "Check the pattern.")
    return [_revision(repo, name, spec) for name in revisions]


def _revision(repo: str, revision: str, spec: CheckpointSpec) -> Checkpoint:
    step = re.search(r"(?:step|checkpoint)[-_]?(\d{1,15})", revision)
    return Checkpoint(spec.model or repo, revision, int(step[1]) if step else None, f"{repo}@{revision}", repo, spec)


def as_named(text: str, revision: str | None) -> Checkpoint:
    """Returns a checkpoint with the names that a run would give to a folder or hub id, which need not exist here."""
    spec, folder = CheckpointSpec(path=text), Path(text)
    is_folder = _is_checkpoint_name(folder.name) or (folder.parts or [""])[0] in _GENERIC
    if not is_folder and (_HUB_ID.fullmatch(text) or (folder.name == text and revision not in (None, "main"))):
        checkpoint = _revision(text, revision or "main", spec)
    else:
        checkpoint = _named(folder, folder, spec)
    return dataclasses.replace(checkpoint, model=checkpoint.model or text, name=checkpoint.name or text)


def _on_disk(spec: CheckpointSpec) -> list[Checkpoint]:
    path = absolute(spec.path)
    if path.is_file():
        if not single_files.is_single(path.name):
            raise InputError(
                f"{spec.path} is a file.", "Name a .gguf or .irpa file, or the folder that holds config.json."
            )
        return [_named_file(path, spec)]
    roots = [path] if path.is_dir() else list(map(Path, sorted(glob.glob(str(path), recursive=True))))  # noqa: PTH207
    if not roots:
        raise NothingThere(
            f"the checkpoint {spec.path} does not exist.", "Give a folder, a glob, or a hub id (org/name)."
        )
    by_path = {}  # The parts of a split file are one checkpoint.
    for root in roots:
        for hit, saved_as in _within(root, spec):
            is_file = single_files.is_single(hit.name) and not hit.is_dir()
            checkpoint = _named_file(hit, spec) if is_file else _named(hit, root, spec)
            by_path[checkpoint.path] = dataclasses.replace(checkpoint, distributed_format=saved_as)
    if not by_path:
        raise NothingThere(
            f"{spec.path} holds no checkpoint.",
            "A checkpoint is a folder with config.json and weights, or a .gguf file.",
        )
    return list(by_path.values())


def _within(root: Path, spec: CheckpointSpec) -> list[_Hit]:
    if not root.is_dir():
        return [(root, None)] if single_files.is_model(root.name) else []
    hits = _search(root, _DEPTH if spec.nested else 0)
    if suffix := {"llamacpp": ".gguf", "sharktank": ".irpa"}.get(spec.engine):
        # Such a file often lies in the folder that it was made from.
        files = (file for path, _ in hits for file in (sorted(path.glob("*")) if path.is_dir() else [path]))
        if models := [file for file in files if single_files.is_model(file.name) and file.suffix.lower() == suffix]:
            return [(file, None) for file in models]
    return hits


def _search(folder: Path, depth: int) -> list[_Hit]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        return [(folder, None)]  # Reading its files will report why.
    names = [entry.name for entry in entries]
    hidden = (".", "tmp", *(["critic"] if "actor" in names else []))
    shown = (entry for entry in entries if not entry.name.startswith(hidden) and not _DRAFT.search(entry.name))
    children = [Path(entry.path) for entry in shown if depth and entry.is_dir()]
    # verl saves the adapter apart. The weights beside it are only its base.
    if (folder / "lora_adapter" / "adapter_config.json").exists():
        return [(folder / "lora_adapter", None)]
    is_step = _is_step_name(folder.name)
    if _is_loadable(names):
        # Trainers save the final model in the run's own folder, beside the earlier checkpoints. DeepSpeed saves its
        # optimizer's state inside a checkpoint, under the name of a step.
        children = [child for child in children if _is_checkpoint_name(child.name) or child.name == "checkpoints"]
        below = [hit for child in children for hit in _search(child, depth - 1)]
        if is_step or "latest" in names:
            below = [(path, saved_as) for path, saved_as in below if not saved_as]
        return [(folder, None), *below]
    if saved_as := distributed.recognise(names):
        exported = folder / "huggingface"
        whole = exported.is_dir() and _is_loadable([path.name for path in exported.glob("*")])
        return [(exported, None) if whole else (folder, saved_as)]
    below = [hit for child in children for hit in _search(child, depth - 1)]
    if all(path.is_file() for path, _ in below):
        below += [(folder / name, None) for name in names if single_files.is_model(name)]
    # What is meant to be a checkpoint is reported as broken, not passed over.
    meant = is_step and names != ["data.pt"]  # verl leaves that behind when it deletes a checkpoint.
    if not below and (meant or any(map(_is_weights, names)) or (depth == _DEPTH and "config.json" in names)):
        return [(folder, None)]
    return below


def _is_loadable(names: Sequence[str]) -> bool:
    has_config = "config.json" in names or "adapter_config.json" in names
    is_mistral = "params.json" in names and any(fnmatch.filter(names, "consolidated*.safetensors"))
    return is_mistral or (has_config and any(map(_is_weights, names)))


def _is_weights(name: str) -> bool:
    return bool(
        re.fullmatch(r".*\.safetensors(\.index\.json)?|(pytorch|adapter)_model(?!_fsdp).*\.bin(\.index\.json)?", name)
    )


def holds_weights(path: str) -> bool:
    """Returns False for a folder that is gone, and for what a deletion has left of one."""
    try:
        names = os.listdir(path)  # noqa: PTH208
    except OSError:
        return os.path.isfile(path)  # noqa: PTH113
    return any(map(_is_weights, names)) or distributed.recognise(names) is not None


def _is_step_name(name: str) -> bool:
    return bool(_STEP.fullmatch(name)) and not name.isdigit()


def _is_checkpoint_name(name: str) -> bool:
    return bool(_STEP.fullmatch(name) or _STAGE.fullmatch(name))


def _skip_generic(folder: Path) -> Path:
    return next((path for path in (folder, *folder.parents) if path.name and path.name.lower() not in _GENERIC), folder)


def _named(folder: Path, root: Path, spec: CheckpointSpec) -> Checkpoint:
    # huggingface_hub makes these paths, but has no function that reads one back.
    if folder.parent.name == "snapshots" and (cached := folder.parent.parent).name.startswith("models--"):
        repo = cached.name.removeprefix("models--").replace("--", "/")
        return Checkpoint(spec.model or repo, folder.name, None, str(folder), repo, spec)
    namesake = _skip_generic(folder)
    if namesake.name.startswith("global_step") and _is_step_name(
        namesake.parent.name
    ):  # DeepSpeed's part of a checkpoint.
        namesake = namesake.parent
    in_run = namesake.parent == root and root.name.lower() not in _GENERIC
    run = _skip_generic(namesake.parent) if _is_checkpoint_name(namesake.name) or in_run else namesake
    numbered = _STEP.fullmatch(namesake.name) or re.search(r"(?:step|checkpoint)[-_=]?(\d{1,15})$", namesake.name)
    step = int(numbered[1]) if numbered else None
    return Checkpoint(spec.model or run.name or namesake.name, namesake.name, step, str(folder), str(run), spec)


def _named_file(path: Path, spec: CheckpointSpec) -> Checkpoint:
    """Names a file. A model's precisions are its checkpoints, but with steps each is a model, with its own curve."""
    path = single_files.first_part(path)
    base, step, precision = single_files.read_name(path)
    folder = _named(path.parent, path.parent, spec)
    model, origin = (base, str(path.parent)) if base else (folder.model, folder.origin)
    if step is None and folder.step is not None:
        model, origin, step = base or folder.model, folder.origin, folder.step
    if step is None:
        name = "-".join(filter(None, ["" if base or folder.name == folder.model else folder.name, precision]))
        name = "-".join(filter(None, [spec.model and base, name]))
        return Checkpoint(spec.model or model, name or spec.model or model, None, str(path), origin, spec)
    model = "-".join(filter(None, [spec.model or model, precision]))
    return Checkpoint(model, f"step-{step}", step, str(path), origin, spec)


def signature(checkpoint: Checkpoint) -> list[tuple[str, int, int]]:
    """Returns the name, size and mtime of each file that could be part of it. Logs, which keep growing, are not."""
    root = Path(checkpoint.copy or checkpoint.folder)
    stamps = []
    paths: Iterable[Path] = root.rglob("*") if checkpoint.distributed_format else root.glob("*")
    if checkpoint.kind in ("gguf", "irpa"):
        paths = single_files.parts(root / Path(checkpoint.path).name).values()
    for path in paths if root.is_absolute() else ():
        with contextlib.suppress(OSError):
            if _PART.search(path.name):
                status = path.stat()
                stamps.append((str(path.relative_to(root)), status.st_size, status.st_mtime_ns))
    return sorted(stamps)


def check_names(checkpoints: Sequence[Checkpoint]) -> None:
    """Refuses names under which two sources' scores would mix."""
    origins: dict[str, Checkpoint] = {}
    paths: dict[tuple[str, str], Checkpoint] = {}
    for checkpoint in checkpoints:
        other = origins.setdefault(checkpoint.model, checkpoint)
        if other.origin != checkpoint.origin and not (other.spec.model and checkpoint.spec.model):
            raise InputError(
                f"{other.origin} and {checkpoint.origin} would both be the model '{checkpoint.model}'.",
                "Give each a `model` in a sweep file, or run them apart with --model.",
            )
        other = paths.setdefault((checkpoint.model, checkpoint.name), checkpoint)
        if other.path != checkpoint.path:
            raise InputError(
                f"{other.path} and {checkpoint.path} would both be {checkpoint.label}.",
                "Give each its own model name, or name only one of them.",
            )
