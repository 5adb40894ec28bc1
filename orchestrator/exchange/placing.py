"""Finds which checkpoint each imported file is of: from the name that it gives, or else from where it lies."""

import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from evalsweep.orchestrator.checkpoints import numbering, searching
from evalsweep.orchestrator.checkpoints.discovery import HUB_ID
from evalsweep.orchestrator.checkpoints.naming import GENERIC, Namer, Names
from evalsweep.orchestrator.exchange.results_file import ResultsFile
from evalsweep.orchestrator.text import listed
from evalsweep.tasks.keys import digest

_DATE = re.compile(r"_?\d{4}-\d\d-\d\dT[\d.:-]+$")
# A bare number may as well be that of a job, and `1000steps` the length of a run.
_NO_STEP = re.compile(r"^\d+$|\dk?[-_]?steps$", re.IGNORECASE)
_FOLDERS = 3


@dataclass(slots=True, eq=False)
class Found:
    """This is a file to import. `place` fills in its checkpoint."""

    path: Path
    root: Path
    """The user named this file or folder."""
    file: ResultsFile
    content_hash: str
    names: Names = dataclasses.field(init=False)
    model_path: str = ""
    is_told_apart: bool = False
    """Its names say more than the model's name in the file does."""


def place(files: Sequence[Found], model: str | None, pattern: str | None, notice: Callable[[str], None]) -> None:
    beside: dict[Path, set[str]] = defaultdict(set)
    for found in files:
        beside[Path(found.file.name).parent].add(Path(found.file.name).name)
        beside[Path(found.file.name)].add(found.file.revision or "main")
    namer = Namer(pattern, beside.__getitem__)
    stepless: dict[tuple[str, str], list[Found]] = defaultdict(list)
    for found in files:
        _by_name(found, namer, pattern)
        if found.names.step is None:
            stepless[found.model_path, found.names.name].append(found)
    for alike in stepless.values():
        _by_location(alike, pattern, notice)
    for found in files:
        names = found.names
        found.is_told_apart |= names.step is not None
        if model:
            found.names = dataclasses.replace(names, run=model, name=model if names.name == names.run else names.name)


def _by_name(found: Found, namer: Namer, pattern: str | None) -> None:
    text, revision, folder = found.file.name, found.file.revision or "main", Path(found.file.name)
    names, own = namer.folder(folder, folder), numbering.read(folder.name, pattern)
    is_in_run = searching.is_ending(folder.name) or (own.counts and (not own.stem or names.run != folder.name))
    is_folder = is_in_run or (folder.parts or [""])[0] in GENERIC
    found.model_path = str(folder)
    if not is_folder and (HUB_ID.fullmatch(text) or (folder.name == text and revision != "main")):
        names, found.model_path = namer.revision(text, revision), f"{text}@{revision}"
    elif names.step is None and (revised := namer.revision(text, revision)).step is not None:
        names = dataclasses.replace(revised, run=names.run, origin=names.origin)
    if names.step is None and found.file.step is not None:
        names = dataclasses.replace(names, name=f"step-{found.file.step}", step=found.file.step)
    found.names = dataclasses.replace(names, run=names.run or text, name=names.name or text)


def _by_location(files: Sequence[Found], pattern: str | None, notice: Callable[[str], None]) -> None:
    """Takes files that give one name. The folders or file names that their user chose may have steps."""
    rests = {}
    for found in files:
        # A folder for each task says nothing of the checkpoint, and beside a step nor does one for each day.
        tasks = [result.task.lower() for result in found.file.results]
        parts = [part for part in _location(found) if not any(_is_named_for(part.lower(), task) for task in tasks)]
        numbered = [(part, numbering.read(part, pattern)) for part in parts if pattern or not _NO_STEP.search(part)]
        if numbered := [(part, own) for part, own in numbered if own.count("steps") is not None]:
            part, own = numbered[-1]
            found.names = dataclasses.replace(found.names, name=part, step=own.count("steps"), branch=own.branch)
            parts = [own.stem if other == part else other for other in parts if not re.fullmatch(r"[\d\W_T]+", other)]
        rests[found] = [part for part in parts if part]
    if not _would_hide(files, rests):
        if len(places := sorted({"/".join(rest) for rest in rests.values()})) > 1:
            notice(
                f"the files in {listed(places, 3)} all name {files[0].file.name}, and are taken to be of one model.\n"
                "If they are not, give --step-pattern, or import each with its own --model."
            )
        return
    shared = set.intersection(*map(set, rests.values()))
    for found in files:
        tag = "-".join(part for part in rests[found] if part not in shared)
        names, found.is_told_apart = found.names, True
        if names.step is not None:
            found.names = dataclasses.replace(names, branch="-".join(filter(None, [tag, names.branch])))
        elif tag:
            found.names = dataclasses.replace(names, name=tag, step=numbering.read(tag).count("steps"))
    stepless = list(dict.fromkeys(found.names.name for found in files if found.names.step is None))
    suggestion = (stepless and numbering.suggest_pattern(stepless)) or ""
    suggestion = suggestion.replace("*", "{run}", 1)
    notice(
        f"{len(files)} files all name {files[0].file.name}, and are told apart by where they lie: "
        f"{listed(list(dict.fromkeys(found.names.name for found in files)), 3)}."
        + (f"\nIf a number there is the step, import them with --step-pattern '{suggestion}'." if suggestion else "")
    )


def _is_named_for(folder: str, task: str) -> bool:
    return folder == task or task.startswith((f"{folder}_", f"{folder}:"))


def _would_hide(files: Sequence[Found], rests: dict[Found, list[str]]) -> bool:
    """Tells whether two files that lie apart have results that would be taken for the same, or for one curve."""
    seen: dict[str, list[str]] = {}
    for found in files:
        for result in found.file.results:
            key = digest(
                [found.names.step is None, found.names.branch, result.task, repr(result.options), found.file.engine]
            )
            if seen.setdefault(key, rests[found]) != rests[found]:
                return True
    return False


def _location(found: Found) -> list[str]:
    """Returns the last folders of the file's path, and its name, without what the other tool has added to them."""
    path, root = found.path.absolute(), found.root.absolute()
    added = {"results", *Path(found.file.name).parts, re.sub(r"[\"<>:/|\\?*\[\]]+", "__", found.file.name)}
    folders = list(itertools.dropwhile(lambda folder: folder.name in added, path.parents))[:_FOLDERS]
    # What lies above both the working folder and the one that was named is none of this evaluation's doing.
    chosen = [
        folder.name
        for place, folder in enumerate(folders)
        if not Path.cwd().is_relative_to(folder) and (not place or any(map(folder.is_relative_to, (root, Path.cwd()))))
    ]
    return [*reversed(chosen), *filter(None, [_DATE.sub("", path.stem).removeprefix("results").strip("_-")])]
