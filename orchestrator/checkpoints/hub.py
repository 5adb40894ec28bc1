"""Lists a model on the Hugging Face hub, pinned to one commit."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from evalsweep.orchestrator.checkpoints import hub_errors, hub_gguf
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.orchestrator.text import listed
from evalsweep.tasks.errors import InputError, summarise
from evalsweep.workers.checkpoint.files import File


def list_revisions(repo: str, notice: Callable[[str], None]) -> list[str]:
    """Returns the repository's branches and tags."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import HfApi, constants
    from huggingface_hub.file_download import repo_folder_name

    try:
        refs = HfApi().list_repo_refs(repo)
    except Exception as error:
        folder = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"), "refs")
        return _cached_instead(f"the revisions of {repo}", error, folder, notice, fewest=1)
    return [ref.name for ref in (*refs.branches, *refs.tags)]


def _cached_instead(
    what: str, error: Exception, folder: Path, notice: Callable[[str], None], *, fewest: int
) -> list[str]:
    """Lists a folder of the hub's local cache, with a notice, since it may hold only a part of what the hub has."""
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    cause = f"{what} could not be listed ({summarise(error)})."
    if len(names) < fewest:
        raise InputError(cause, "Check the name, the network and HF_TOKEN.") from None
    status = getattr(getattr(error, "response", None), "status_code", 0)
    if status == 429 or status >= 500:
        raise InputError(cause, "Run again later, or set HF_HUB_OFFLINE=1 to use what was fetched before.") from None
    notice(f"{cause}\nOnly the {len(names)} that were fetched before are used.")
    return names


def _snapshot(repo: str, revision: str, first: str) -> Path:
    from huggingface_hub import errors

    try:
        for name in (first, "adapter_config.json", "params.json"):
            with contextlib.suppress(errors.EntryNotFoundError):
                return File(name, repo, revision).download().parent
        return File(first, repo, revision).download().parent  # This fails again, with the error that is reported.
    except errors.GatedRepoError:
        raise hub_errors.gated(repo) from None
    except errors.RevisionNotFoundError:
        raise hub_errors.no_revision(repo, revision) from None
    except Exception as error:
        if isinstance(error, errors.RemoteEntryNotFoundError) and first == "config.json":
            _refuse_ggufs(repo, revision)
        cause = f"{repo} is not a folder here, and could not be fetched from the hub ({summarise(error)})."
        raise InputError(cause, "Check the name, the network and HF_TOKEN.") from None


def _refuse_ggufs(repo: str, revision: str) -> None:
    if choices := hub_gguf.choices(repo, revision):
        name = repo if revision == "main" else f"{repo}@{revision}"
        remedy = f"Name one as {name}:{choices[0]}, or all as '{name}:*'."
        raise InputError(f"{repo} holds GGUF files: {listed(choices, 30)}.", remedy) from None


@dataclass(frozen=True, slots=True)
class Hub:
    """Lists repositories' files, and remembers each commit's list so that a rerun needs no network."""

    memory: Memory
    notice: Callable[[str], None]

    def files(self, repo: str, revision: str, first: str) -> dict[str, File]:
        """Fetching `first` finds the commit, from the hub's local cache if the hub cannot be reached."""
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        from huggingface_hub import HfApi

        snapshot = _snapshot(repo, revision, first)
        key = ["hub listing", repo, snapshot.name]
        if (names := self.memory.recall(key)) is None:
            try:
                siblings = HfApi().model_info(repo, revision=snapshot.name, timeout=30).siblings or []
            except Exception as error:
                names = _cached_instead(f"the files of {repo}@{revision}", error, snapshot, self.notice, fewest=2)
            else:
                self.memory.remember(key, names := [file.rfilename for file in siblings])
        return {name: File(name, repo, snapshot.name) for name in names}
