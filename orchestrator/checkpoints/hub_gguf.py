"""Finds the GGUF files that a name such as `org/name:Q4_K_M` means on the hub, without downloading them."""

import contextlib
import fnmatch
import functools
import hashlib
import json
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from evalsweep.orchestrator.checkpoints import hub_errors, single_files
from evalsweep.orchestrator.checkpoints.naming import GENERIC, Names
from evalsweep.orchestrator.durable import durably
from evalsweep.tasks.errors import InputError, summarise
from evalsweep.workers.checkpoint.files import File
from evalsweep.workers.storage import cache

_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:(?:@(?P<revision>[^\s:]+))?:(?P<wanted>.+)"
    r"|(?:@(?P<plain_revision>[^\s:/]+))?/(?P<file>.+\.gguf))",
    re.IGNORECASE,
)
_FRESH_SECONDS = 60


class Reference(NamedTuple):
    repo: str
    revision: str
    wanted: str
    """It is a precision, a file's path within the repository, or a pattern of either."""

    def __str__(self) -> str:
        return f"{self.repo}@{self.revision}:{self.wanted}"


class Listing(NamedTuple):
    commit: str
    names: list[str]
    fault: str = ""
    """If it is set, the hub could not be asked for this reason, and the listing is an earlier one."""


def reference(text: str) -> Reference | None:
    """Returns what the text names, if it is of the hub. A mistyped path is not for the hub to see."""
    if not (match := _NAME.fullmatch(text)):
        return None
    revision, owner = match["revision"] or match["plain_revision"], text.partition("/")[0]
    if not revision and (Path(owner).is_dir() or owner in GENERIC):
        return None
    return Reference(match["repo"], revision or "main", match["wanted"] or match["file"])


def find(named: Reference, step: int | None, model: str | None, notice: Callable[[str], None]) -> dict[str, Names]:
    """Returns the checkpoints' names by their paths. `step` is that of the revision, and `model` is the user's."""
    listing = list_files(named.repo, named.revision)
    if listing.fault:
        notice(f"{listing.fault}\nIts earlier listing is used.")
    models = _models(listing)
    wanted = named.wanted.lower()
    found = {
        first
        for name, first in models.items()
        if fnmatch.fnmatchcase((name if single_files.is_single(wanted) else _precision(name)).lower(), wanted)
    }
    # Most repositories hold one model, whose name their files only repeat.
    has_several = len({single_files.read_name(Path(name).name)[0] for name in models}) > 1
    return {
        str(named._replace(wanted=name)): _names(named, name, step, model or named.repo, has_several=has_several)
        for name in sorted(found)
    }


def choices(repo: str, revision: str) -> list[str]:
    """Returns what may follow the colon."""
    return sorted({_precision(name) or first for name, first in _models(list_files(repo, revision)).items()})


def files(path: str) -> dict[str, File]:
    """Returns the parts of the checkpoint at a path that `find` gave, under the names that a copy on disk has."""
    named = reference(path)
    assert named
    listing = list_files(named.repo, named.revision)
    parts = {name: _beside(named.wanted, part) for name, part in single_files.parts(named.wanted).items()}
    if missing := [part for part in parts.values() if part not in listing.names]:
        raise InputError(f"{path} is incomplete: {missing[0]} is missing.", "Name another file or revision.")
    return {name: File(part, named.repo, listing.commit) for name, part in parts.items()}


def list_files(repo: str, revision: str) -> Listing:
    """Asks the hub at most once a minute, since a watch looks far more often."""
    answer = _ask(repo, revision, int(time.monotonic() / _FRESH_SECONDS))
    if isinstance(answer, InputError):
        raise answer.with_traceback(None)
    return answer


@functools.lru_cache(maxsize=1024)
def _ask(repo: str, revision: str, _minute: int) -> Listing | InputError:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import HfApi, constants, errors

    key = hashlib.sha256(f"{constants.ENDPOINT} {repo}@{revision}".encode()).hexdigest()[:32]
    kept = cache.folder() / "listings" / f"{key}.json"
    try:
        info = HfApi().model_info(repo, revision=revision, timeout=30)
    except errors.GatedRepoError:
        return hub_errors.gated(repo)
    except errors.RevisionNotFoundError:
        return hub_errors.no_revision(repo, revision)
    except Exception as error:
        fault = f"{repo} is not a folder here, and could not be listed on the hub ({summarise(error)})."
        with contextlib.suppress(OSError, ValueError):
            commit, names = json.loads(kept.read_bytes())
            return Listing(commit, names, f"the files of {repo} could not be listed ({summarise(error)}).")
        return InputError(fault, "Check the name, the network and HF_TOKEN.")
    names = [file.rfilename for file in info.siblings or () if file.rfilename.lower().endswith(".gguf")]
    with contextlib.suppress(InputError), durably(kept) as stream:  # It only serves a later run without a network.
        stream.write(json.dumps([info.sha, names]).encode())
    return Listing(str(info.sha), names)


def _models(listing: Listing) -> dict[str, str]:
    """Returns each file that is of a model, with the first part of that model."""
    names = (name for name in listing.names if single_files.is_model(Path(name).name))
    return {name: _beside(name, single_files.first_part(Path(name).name)) for name in names}


def _beside(path: str, name: str) -> str:
    return Path(path).with_name(name).as_posix()


def _precision(path: str) -> str:
    return single_files.read_name(Path(path).name)[2]


def _names(named: Reference, path: str, step: int | None, model: str, *, has_several: bool) -> Names:
    """As on disk, a model's precisions are its checkpoints, but with steps each is a model with its own curve."""
    base, own_step, precision = single_files.read_name(Path(path).name)
    kind = [base if has_several else "", precision]
    if (step := step if own_step is None else own_step) is not None:
        return Names("-".join(filter(None, [model, *kind])), f"step-{step}", step, named.repo)
    name = "-".join(filter(None, ["" if named.revision == "main" else named.revision, *kind]))
    return Names(model, name or "main", None, named.repo)
