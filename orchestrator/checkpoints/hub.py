"""Lists a model on the Hugging Face hub, pinned to one commit."""

import contextlib
import os
from pathlib import Path

from evalsweep.orchestrator.store.memory import Memory
from evalsweep.tasks.errors import InputError, summarise
from evalsweep.workers.checkpoint.files import File


def list_revisions(repo: str) -> list[str]:
    """Its branches and tags, or, if the hub cannot be reached, those that were fetched before."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import HfApi, constants

    try:
        refs = HfApi().list_repo_refs(repo)
    except Exception as error:
        cached = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "refs")
        if known := [path.relative_to(cached).as_posix() for path in cached.rglob("*") if path.is_file()]:
            return known
        raise InputError(
            f"the revisions of {repo} could not be listed ({summarise(error)}).",
            "Check the name, the network and HF_TOKEN.",
        ) from None
    return [ref.name for ref in (*refs.branches, *refs.tags)]


def _snapshot(repo: str, revision: str, first: str) -> Path:
    from huggingface_hub import errors

    try:
        return File(first, repo, revision).download().parent
    except errors.EntryNotFoundError:
        for other in ("adapter_config.json", "params.json"):
            with contextlib.suppress(errors.EntryNotFoundError):
                return File(other, repo, revision).download().parent
        raise


def list_repository(repo: str, revision: str, memory: Memory, first: str = "config.json") -> dict[str, File]:
    """Fetching `first` finds the commit, from the hub's local cache if the hub cannot be reached."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import HfApi, errors

    try:
        snapshot = _snapshot(repo, revision, first)
    except errors.GatedRepoError:
        raise InputError(
            f"the model {repo} is gated.", f"Accept its terms at https://huggingface.co/{repo} and set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(
            f"{repo} has no revision '{revision}'.", "Name one of its branches, tags or commits."
        ) from None
    except Exception as error:
        raise InputError(
            f"{repo} is not a folder here, and could not be fetched from the hub ({summarise(error)}).",
            "Check the name, the network and HF_TOKEN.",
        ) from None
    key = ["hub listing", repo, snapshot.name]
    if (names := memory.recall(key)) is None:
        try:
            listed = HfApi().model_info(repo, revision=snapshot.name, timeout=30).siblings or []
            names = [file.rfilename for file in listed]
            memory.remember(key, names)
        except Exception:
            names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
    return {name: File(name, repo, snapshot.name) for name in names}
