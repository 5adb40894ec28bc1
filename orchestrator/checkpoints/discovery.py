"""Finds the checkpoints that a sweep names, on disk, in a bucket or on the hub."""

import contextlib
import dataclasses
import fnmatch
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from evalsweep.orchestrator.checkpoints import distributed, hub, hub_gguf, locations, numbering, searching, single_files
from evalsweep.orchestrator.checkpoints.locations import BucketPath, Location
from evalsweep.orchestrator.checkpoints.locations import absolute as absolute
from evalsweep.orchestrator.checkpoints.naming import GENERIC, Namer, Names, on_disk_or, saved_step
from evalsweep.orchestrator.sweep.spec import CheckpointSpec
from evalsweep.orchestrator.text import label, listed
from evalsweep.tasks.errors import InputError
from evalsweep.workers.engines.base import Kind
from evalsweep.workers.storage import addresses

HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\S+))?")
_PART = re.compile(
    r"(\.(safetensors|gguf|irpa|bin|pt|pth|ckpt|distcp|metadata|json|jinja|model|tiktoken|py)|(merges|vocab)\.txt)$"
)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    model: str
    name: str
    step: int | None
    path: str
    """It is an absolute folder or file, an address, `org/name@revision`, that with `:file.gguf`, or a label."""
    origin: str
    """This folder or repository gives the model its name."""
    spec: CheckpointSpec
    distributed_format: distributed.Format | None = None
    """A distributed checkpoint has this, and must be converted before it can be loaded."""
    copy: str | None = None
    """A staged or converted copy is read in its place."""
    is_staged: bool = False
    """A staged copy is removed when the checkpoint is done."""
    unit: str = "steps"
    """Its step counts these. A run whose names have no steps may be numbered by epochs or tokens."""

    @property
    def label(self) -> str:
        return label(self.model, self.name, self.step)

    @property
    def kind(self) -> Kind:
        if not single_files.is_single(self.path):
            return "label" if self.spec.engine == "server" and not locations.is_located(self.path) else "folder"
        return "gguf" if self.path.lower().endswith(".gguf") else "irpa"

    @property
    def folder(self) -> str:
        """Returns the folder that holds its files."""
        is_file = self.kind in ("gguf", "irpa") and locations.is_located(self.path)
        return str(locations.parse(self.path).parent) if is_file else self.path

    @property
    def is_in_bucket(self) -> bool:
        return addresses.is_address(self.path) and self.kind != "label"

    def place(self) -> tuple[object, ...]:
        """Returns a key that sorts by model and step."""
        return (
            self.model,
            self.step is None,
            self.step or 0,
            self.name == self.model,
            numbering.natural_order(self.name),
        )


class NothingThere(InputError):
    """No checkpoint can be found yet. A watch waits, and looks again."""


def hub_reference(text: str) -> tuple[str, str] | None:
    """Returns the repository and revision, if this is a hub id and not a path."""
    match = HUB_ID.fullmatch(text)
    if not match or Path(text).exists():
        return None
    if not match["revision"] and text.partition("/")[0] in GENERIC:  # `runs/math`, before a trainer has made it.
        return None
    return match["repo"], match["revision"] or "main"


def is_pattern(revision: str) -> bool:
    return bool(set(revision) & set("*?["))


def discover(
    spec: CheckpointSpec,
    notice: Callable[[str], None] = warnings.warn,
    known: Iterable[str] = (),
    *,
    is_of_run: bool = False,
) -> list[Checkpoint]:
    """Returns the checkpoints that one entry of a sweep names, in the order of their steps.

    `known` are the paths of checkpoints that were seen before, and may be gone. If it `is_of_run`, a numbered
    folder is named as a step of the folder above, even while it is the only one there.
    """
    if spec.engine == "server" and _is_label(spec.path):
        return [_labelled(spec)]
    locations.forget_listings()
    if named := hub_gguf.reference(spec.path):
        return sorted(_gguf_on_hub(named, spec, notice), key=Checkpoint.place)
    reference = None if single_files.is_single(spec.path) else hub_reference(spec.path)
    checkpoints = _on_hub(*reference, spec, notice) if reference else _in_folders(spec, known, is_of_run)
    return sorted(checkpoints, key=Checkpoint.place)


def discover_one(spec: CheckpointSpec, known: Collection[str]) -> Checkpoint:
    """Returns the checkpoint that a trainer has just saved at the entry's path, or in a folder below it."""
    try:
        found = discover(spec.model_copy(update={"nested": False}), known=known, is_of_run=True)
    except NothingThere:
        found = []
    if not any(checkpoint.distributed_format or searching.holds_weights(checkpoint.path) for checkpoint in found):
        found = discover(spec, known=known, is_of_run=True)
    if found[1:]:
        raise InputError(f"{spec.path} holds {len(found):,} checkpoints.", f"Submit each, such as {found[0].path}.")
    return found[0]


def with_saved_step(checkpoint: Checkpoint) -> Checkpoint:
    """A final save has no step in its name. It gets one only after it has been picked as the newest."""
    if checkpoint.step is not None or checkpoint.kind != "folder" or not locations.is_located(checkpoint.path):
        return checkpoint
    return dataclasses.replace(checkpoint, step=saved_step(locations.parse(checkpoint.path)))


def _is_label(text: str) -> bool:
    """Tells a label from a path. What looks like a mistyped path is none, or its results would pass for the files'."""
    is_path = text.startswith((".", "~")) or locations.is_located(text) or is_pattern(text)
    is_path = is_path or single_files.is_single(text)
    return not (is_path or Path(text).exists() or ("/" in text and Path(text.partition("/")[0]).is_dir()))


def _labelled(spec: CheckpointSpec) -> Checkpoint:
    model, _, name = spec.path.partition("@")
    step = numbering.read(name, spec.step_pattern).count("steps")
    return Checkpoint(spec.model or model, name or model, step, spec.path, model, spec)


def _on_hub(repo: str, revision: str, spec: CheckpointSpec, notice: Callable[[str], None]) -> list[Checkpoint]:
    # Beside a folder `runs`, `runs/typo` is a mistyped path, and its name is not for the hub to see.
    if "@" not in spec.path and Path(repo).parent.is_dir():
        raise NothingThere(f"the checkpoint {repo} does not exist.", f"Check the path. For the hub, write {repo}@main.")
    everything = hub.list_revisions(repo, notice) if is_pattern(revision) else [revision]
    if not (revisions := fnmatch.filter(everything, revision)):
        raise NothingThere(f"no branch or tag of {repo} matches '{revision}'.", "Check the pattern.")
    namer = Namer(spec.step_pattern, lambda _: everything)
    return _checkpoints({f"{repo}@{name}": namer.revision(repo, name) for name in revisions}, spec)


def _gguf_on_hub(named: hub_gguf.Reference, spec: CheckpointSpec, notice: Callable[[str], None]) -> list[Checkpoint]:
    repo = named.repo
    found: dict[str, Names] = {}
    try:
        everything = hub.list_revisions(repo, notice) if is_pattern(named.revision) else [named.revision]
        namer = Namer(spec.step_pattern, lambda _: everything)
        for revision in (revisions := fnmatch.filter(everything, named.revision)):
            step = namer.revision(repo, revision).step
            found |= hub_gguf.find(named._replace(revision=revision), step, spec.model, notice)
    except InputError as error:
        # `out/math/*.gguf` may also be a folder that a trainer is yet to make.
        raise (error if set(spec.path) & set(":@") else NothingThere(error.cause, error.remedy)) from None
    if not revisions:
        raise NothingThere(f"no branch or tag of {repo} matches '{named.revision}'.", "Check the pattern.")
    if not found:
        has = hub_gguf.choices(repo, revisions[0])
        remedy = f"It has {listed(has, 30)}." if has else f"It has none. For its model, write {repo} alone."
        raise NothingThere(f"no GGUF file of {repo} matches '{named.wanted}'.", remedy)
    return [Checkpoint(names.model, names.name, names.step, path, repo, spec) for path, names in found.items()]


def _checkpoints(by_path: dict[str, Names], spec: CheckpointSpec) -> list[Checkpoint]:
    # The user's name stands as it is, unless that would put several branches on one curve.
    has_branches = len({names.branch for names in by_path.values()}) > 1
    checkpoints = []
    for path, names in by_path.items():
        if spec.model:
            names = dataclasses.replace(names, run=spec.model, branch=names.branch if has_branches else "")
        checkpoints.append(Checkpoint(names.model, names.name, names.step, path, names.origin, spec, unit=names.unit))
    return checkpoints


def _in_folders(spec: CheckpointSpec, known: Iterable[str], is_of_run: bool) -> list[Checkpoint]:
    path = absolute(spec.path)
    if path.is_file() and not (single_files.is_single(path.name) or distributed.is_lightning(path.name)):
        raise InputError(f"{spec.path} is a file.", "Name a .gguf or .irpa file, or the folder that holds config.json.")
    roots = [path] if path.exists() else locations.matches(path)
    if not roots:
        remedy = "Give a folder, a glob, or a hub id (org/name)." if isinstance(path, Path) else "Check the address."
        raise NothingThere(f"the checkpoint {spec.path} does not exist.", remedy)
    namer = Namer(spec.step_pattern, on_disk_or(known))
    folders: dict[str, Names] = {}
    formats: dict[str, distributed.Format | None] = {}
    files: dict[str, Checkpoint] = {}
    for root in roots:
        run = root.parent if is_of_run and numbering.read(root.name, spec.step_pattern).counts else root
        for hit, saved_as in _within(root, spec, is_named=root == path):
            if single_files.is_single(hit.name) and not hit.is_dir():
                first = hit.parent / single_files.first_part(hit.name)  # The parts of a split file are one checkpoint.
                names = namer.file(first, spec.model)
                files[str(first)] = Checkpoint(names.model, names.name, names.step, str(first), names.origin, spec)
            else:
                folders[str(hit)], formats[str(hit)] = namer.folder(hit, run), saved_as
    if not (folders or files):
        raise NothingThere(
            f"{spec.path} holds no checkpoint.",
            "A checkpoint is a folder with config.json and weights, or a .gguf file.",
        )
    found = [
        dataclasses.replace(named, distributed_format=formats[named.path]) for named in _checkpoints(folders, spec)
    ]
    # A trainer's shards need no converting where their export lies beside them, as `step1000-hf` does.
    exported = {(named.model, named.step) for named in found if named.step is not None and not named.distributed_format}
    found = [named for named in found if not (named.distributed_format and (named.model, named.step) in exported)]
    if not spec.convert and not all(named.distributed_format for named in found):  # Lightning keeps these to resume.
        found = [named for named in found if named.distributed_format != distributed.LIGHTNING]
    return [*found, *files.values()]


def _within(root: Location, spec: CheckpointSpec, *, is_named: bool) -> list[searching.Hit]:
    if not root.is_dir():
        if distributed.is_lightning(root.name):
            return [(root, distributed.LIGHTNING)]
        return [(root, None)] if is_named or single_files.is_model(root.name) else []
    hits = searching.search(root, searching.DEPTH if spec.nested else 0, spec.step_pattern)
    if suffix := {"llamacpp": ".gguf", "sharktank": ".irpa"}.get(spec.engine):
        # Such a file often lies in the folder that it was made from.
        files = (file for path, _ in hits for file in (_children(path) if path.is_dir() else [path]))
        if models := [file for file in files if single_files.is_model(file.name) and file.suffix.lower() == suffix]:
            return [(file, None) for file in models]
    return hits


def _children(folder: Location) -> list[Location]:
    with contextlib.suppress(OSError):
        return [folder / name for name in locations.entries(folder)]
    return []


def signature(checkpoint: Checkpoint) -> list[tuple[str, int, int]]:
    """Returns the name, size and mtime of each file that could be part of it. Logs, which keep growing, are not.

    An object's name has its version, since its time is only to the second.
    """
    if not checkpoint.copy and isinstance(folder := locations.parse(checkpoint.folder), BucketPath):
        is_single = checkpoint.kind in ("gguf", "irpa")
        own = single_files.parts(checkpoint.path).values()
        parts = (path for path in folder.iterdir() if (path.name in own if is_single else _PART.search(path.name)))
        objects = (path.file().object for path in parts if path.is_file())
        return [(f"{found.address} {found.version}", found.size, found.modified_ns) for found in objects if found]
    root = Path(checkpoint.copy or checkpoint.folder)
    stamps = []
    paths: Iterable[Path] = root.rglob("*") if checkpoint.distributed_format else root.glob("*")
    if checkpoint.distributed_format == distributed.LIGHTNING and not checkpoint.copy:
        paths = [root]
    elif checkpoint.kind in ("gguf", "irpa"):
        paths = [root / name for name in single_files.parts(checkpoint.path).values()]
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
