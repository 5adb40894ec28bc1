"""Gives a checkpoint its model, name and step, from its path and from the names beside it."""

import contextlib
import dataclasses
import functools
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.checkpoints import locations, numbering, searching, single_files
from evalsweep.orchestrator.checkpoints.locations import Location
from evalsweep.orchestrator.checkpoints.numbering import Numbering

_COLLECTIONS = {"models", "runs", "saves"}
"""What lies side by side in these is usually of different runs."""
GENERIC = {"actor", "checkpoint", "checkpoints", "ckpt", "ckpts", "hf", "hf_model", "huggingface", "lora_adapter"}
GENERIC |= {"model", "out", "output", "output_dir", "outputs", "results", "snapshots", "trainer_output", *_COLLECTIONS}
_EXPORT = re.compile(r"hf|huggingface|export|convert|consolidat|merged|unsharded|policy|actor|^model$", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Names:
    run: str
    name: str
    step: int | None
    origin: str
    """This folder or repository gives the run its name."""
    branch: str = ""
    """It tells apart the curves of one run, such as stages whose steps each count from 0."""
    unit: str = "steps"
    """The step counts these."""

    @property
    def model(self) -> str:
        return f"{self.run}-{self.branch}" if self.branch else self.run


class _Neighbours:
    """Sums up the names in one folder, or the revisions of one repository."""

    def __init__(self, names: Collection[str], pattern: str | None) -> None:
        self.names = set(names)
        self.numbered = [own for name in names if (own := numbering.read(name, pattern)).counts]
        self.stems = Counter(own.stem for own in self.numbered)
        places = {(own.stem, own.branch, *own.counts.items()) for own in self.numbered}
        self.has_several_runs = sum(count > 1 for count in self.stems.values()) > 1
        self.has_several_runs |= len({place[1:] for place in places}) < len(places)
        """Text before the number may also be a remark on one checkpoint, as in `interrupted-checkpoint-1200`."""
        self.unit = next((unit for unit in numbering.UNITS if any(unit in own.counts for own in self.numbered)), "")
        # If one is at epoch 1.5, no whole number would place the others rightly beside it.
        self.is_whole = all(own.count(self.unit) is not None for own in self.numbered if self.unit in own.counts)
        both = [own for own in self.numbered if own.counts.keys() >= {"epochs", "steps"}]
        points = sorted({(own.stem, own.branch, own.counts["epochs"], own.counts["steps"]) for own in both})
        self.restart_each_epoch = any(a[:2] == b[:2] and a[3] >= b[3] for a, b in itertools.pairwise(points))

    def step(self, own: Numbering) -> int | None:
        return own.count(self.unit) if self.is_whole else None

    def branch(self, own: Numbering, *, with_stem: bool = True) -> str:
        epoch = f"epoch{own.counts['epochs']}" if self.restart_each_epoch and "epochs" in own.counts else ""
        return "-".join(filter(None, [own.stem if with_stem and self.has_several_runs else "", own.branch, epoch]))


class Namer:
    """Names the checkpoints of one search. `beside` lists the folders in a folder, and is asked once for each."""

    def __init__(self, pattern: str | None, beside: Callable[[Any], Collection[str]]) -> None:
        self._pattern = pattern
        self._beside = functools.cache(beside)
        self._summed = functools.cache(lambda parent: _Neighbours(self._beside(parent), pattern))
        self._sides = functools.cache(lambda run: _side_models(run / name for name in searching.subfolders(run)))

    def revision(self, repo: str, revision: str) -> Names:
        own, neighbours = numbering.read(revision, self._pattern), self._neighbours(Path(repo), revision)
        if not own.counts:
            return Names(repo, revision, None, repo)
        return Names(repo, revision, neighbours.step(own), repo, neighbours.branch(own), neighbours.unit)

    def folder(self, folder: Location, root: Location) -> Names:
        """Names a checkpoint that was found by searching `root`."""
        # huggingface_hub makes these paths, but has no function that reads one back.
        if folder.parent.name == "snapshots" and (cached := folder.parent.parent).name.startswith("models--"):
            repo = cached.name.removeprefix("models--").replace("--", "/")
            return Names(repo, folder.name, None, repo)
        namesake = self._namesake(folder)
        if (own := numbering.read(namesake.name, self._pattern)).counts and not self._is_run(namesake):
            names = self._numbered(namesake, own, root)
            return dataclasses.replace(
                names, branch="-".join(filter(None, [names.branch, self._part(folder, namesake)]))
            )
        in_run = namesake.parent == root and root.name.lower() not in GENERIC
        run = _skip_generic(namesake.parent) if searching.is_ending(namesake.name) or in_run else namesake
        return Names(run.name or namesake.name, namesake.name, None, str(run))

    def file(self, path: Location, model: str | None) -> Names:
        """Names a file. A model's precisions are its checkpoints, but with steps each is a model with its own curve."""
        base, step, precision = single_files.read_name(path.name)
        folder = self.folder(path.parent, path.parent)
        run, origin = (base, str(path.parent)) if base else (folder.model, folder.origin)
        if step is None and folder.step is not None:
            run, origin, step = base or folder.model, folder.origin, folder.step
        if step is None:
            name = "-".join(filter(None, ["" if base or folder.name == folder.model else folder.name, precision]))
            name = "-".join(filter(None, [model and base, name]))
            return Names(model or run, name or model or run, None, origin)
        return Names("-".join(filter(None, [model or run, precision])), f"step-{step}", step, origin)

    def _neighbours(self, parent: Location, name: str) -> _Neighbours:
        summed = self._summed(parent)
        return summed if name in summed.names else _Neighbours([*summed.names, name], self._pattern)

    def _is_run(self, folder: Location) -> bool:
        """Tells a run with a name such as `sft_ep3` from a checkpoint, by the checkpoints that it holds."""
        within = () if searching.is_step(folder.name) else self._beside(folder)
        return any(searching.is_step(name) and not name.startswith("global_step") for name in within)

    def _namesake(self, folder: Location) -> Location:
        """Returns the folder whose name places the checkpoint. The weights may lie a level or two down."""
        namesake = _skip_generic(folder)
        above = _skip_generic(namesake.parent)
        if namesake.name.startswith("global_step") and searching.is_step(above.name):  # DeepSpeed's part of one.
            return above if above == namesake.parent else namesake
        if numbering.read(namesake.name, self._pattern).counts or searching.is_ending(namesake.name):
            return namesake
        outer = numbering.read(above.name, self._pattern)
        # `2024/llama` and `sft-3epochs/llama` are no checkpoints of a run.
        is_doubtful = bool(outer.stem) or (above.name.isdigit() and not self._pattern)
        is_export = "steps" in outer.counts and _EXPORT.search(namesake.name)
        return above if outer.counts and (is_export or not is_doubtful) else namesake

    def _part(self, folder: Location, namesake: Location) -> str:
        """Returns what tells this folder from the other models that the run's steps have."""
        if (part := _skip_generic(folder)) == namesake or part.name.startswith("global_step"):
            return ""
        return part.name if numbering.is_average(part.name) or part.name in self._sides(namesake.parent) else ""

    def _numbered(self, namesake: Location, own: Numbering, root: Location) -> Names:
        parent, name = namesake.parent, namesake.name
        neighbours = self._neighbours(parent, name)
        run, in_collection = _skip_generic(parent), parent.name.lower() in ("", *_COLLECTIONS)
        # `sft-1epoch` and `sft-3epochs` among models are two runs.
        is_alone = neighbours.stems[own.stem] == 1 or (in_collection and own.stem and "steps" not in own.counts)
        is_plain = searching.is_step(name) or searching.is_ending(name) or own != numbering.read(name)
        could_be_a_model = not (is_plain or name.isdigit()) if in_collection else own.stem
        if is_alone and could_be_a_model and (in_collection or not locations.is_within(run, root)):
            return Names(name, name, own.count("steps"), str(namesake))
        step, unit = neighbours.step(own), neighbours.unit
        if "steps" not in own.counts and (saved := saved_step(namesake)) is not None:
            step, unit = saved, "steps"
        if in_collection and own.prefix:
            branch = neighbours.branch(own, with_stem=False)
            return Names(own.stem or own.prefix, name, step, str(parent / (own.stem or own.prefix)), branch, unit)
        return Names(run.name or name, name, step, str(run), neighbours.branch(own), unit)


def on_disk_or(known: Iterable[str]) -> Callable[[Location], Collection[str]]:
    """Returns a `beside` that also counts these paths, so that no name changes when a trainer deletes a checkpoint."""
    children: dict[str, set[str]] = defaultdict(set)
    for path in known:
        while path:
            path, _, name = path.rpartition("/")
            children[path].add(name)
    return lambda folder: {*searching.subfolders(folder), *children.get(str(folder), ())}


def _skip_generic(folder: Location) -> Location:
    upwards: tuple[Location, ...] = (folder, *folder.parents)
    return next((path for path in upwards if path.name and path.name.lower() not in GENERIC), folder)


def _side_models(steps: Iterable[Location]) -> set[str]:
    """Returns the names of the models that some step has beside its main one, such as `student` beside `policy`."""
    names: set[str] = set()
    for step in steps:
        parts = {_skip_generic(path) for path, saved_as in searching.search(step, 3) if not saved_as}
        own = {part.name for part in parts if part != step}
        exports = set(filter(_EXPORT.search, own))
        names |= own - (exports if step not in parts and len(exports) == 1 else set()) if len(parts) > 1 else set()
    return names


def saved_step(folder: Location) -> int | None:
    """Returns the step that transformers' Trainer has written into the checkpoint, if it has."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        step = json.loads((folder / "trainer_state.json").read_bytes())["global_step"]
        return step if type(step) is int and 0 <= step < 2**63 else None
    return None
