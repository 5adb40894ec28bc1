"""Loads a task's dataset from a local mirror or the hub, and notes what was read."""

import glob
import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import datasets
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError

from evalsweep.tasks.definitions import is_local_data, walk
from evalsweep.tasks.errors import InputError, summarise
from evalsweep.tasks.harness.configs import FILE_FORMATS
from evalsweep.tasks.harness.sources import Sources
from evalsweep.tasks.revisions import file_hash

_FORMATS = {".jsonl": "json", ".parquet": "parquet", ".csv": "csv"}


def redirect(data_dir: Path | None, scratch: Path, *, watch_files: bool) -> Sources:
    """Routes every `load_dataset` of this process through the mirror. It cannot be undone, so fork first."""
    sources = Sources()
    load = datasets.load_dataset

    def load_dataset(path: str, name: str | None = None, **settings: Any) -> Any:
        if path in FILE_FORMATS or is_local_data(path):
            walk(settings.get("data_files"), str, sources.patterns.add)
            if is_local_data(path):
                sources.patterns.add(f"{glob.escape(path)}/**")
            # `datasets` judges its cache of local files by their times alone.
            return load(path, name, **settings | {"cache_dir": str(scratch)})
        # Inspect's tasks often pick a dataset's config by its folder.
        if data_dir and not name and settings.get("data_dir") and (data_dir / path / settings["data_dir"]).is_dir():
            name = settings.pop("data_dir")
        folder = (data_dir or Path("DIR")) / path / (name or "default")
        if data_dir:
            sources.patterns.add(f"{glob.escape(str(folder))}/*")
            if files := _split_files(folder):
                if narrowing := [name for name in ("data_dir", "data_files") if settings.get(name)]:
                    raise InputError(
                        f"it takes part of {path} through `{narrowing[0]}`, which a mirror cannot tell apart.",
                        f"Remove {folder} to load it from the hub.",
                    )
                sources.mirror = folder
                splits = datasets.DatasetDict({split: _read(load, file, scratch) for split, file in files.items()})
                if (split := settings.get("split")) and split not in splits:
                    raise InputError(f"its data has no `{split}` split.", f"Add {folder}/{split}.jsonl.")
                return splits[split] if split else splits
        sources.hub.add((path, settings.get("revision") or "main"))
        try:
            return load(path, name, **settings)
        except Exception as error:
            raise _hub_error(path, folder, error) from error

    datasets.load_dataset = load_dataset
    # The map cache lies beside the dataset and can hold a shuffle made under another seed.
    datasets.Dataset._get_cache_file_path = lambda _, fingerprint: str(scratch / f"cache-{fingerprint}.arrow")
    if watch_files:
        _watch_files(sources, scratch)
    return sources


def _split_files(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for file in sorted(folder.glob("[!.]*")):
        if file.suffix in _FORMATS and files.setdefault(file.stem, file) != file:
            raise InputError(f"{folder} holds both {files[file.stem].name} and {file.name}.", "Keep one of them.")
    return files


def _read(load: Any, file: Path, scratch: Path) -> Any:
    # Left to itself, the CSV reader turns the answers "None" and "NA" into missing values.
    settings = {"keep_default_na": False, "encoding": "utf-8-sig"} if file.suffix == ".csv" else {}
    try:
        pattern = glob.escape(str(file))
        return load(_FORMATS[file.suffix], data_files=pattern, split="train", cache_dir=str(scratch), **settings)
    except Exception as error:
        cause = summarise(error.__cause__ or error)
        raise InputError(f"{file} cannot be read ({cause}).", "Correct the file or copy it again.") from error


def _hub_error(path: str, folder: Path, error: Exception) -> InputError:
    mirror = f"put its splits in {folder}/ as <split>.jsonl, for --data-dir"
    # `datasets` raises its own error in place of the hub's, and drops the cause.
    if isinstance(error, GatedRepoError) or "is a gated dataset" in str(error):
        return InputError(
            f"the dataset {path} is gated.",
            f"Accept its terms at https://huggingface.co/datasets/{path} and set HF_TOKEN, or {mirror}.",
        )
    return InputError(
        f"the dataset {path} could not be fetched ({summarise(error)}).",
        f"Check the network and HF_TOKEN, or {mirror}.",
    )


def _libraries() -> list[str]:
    installed = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    return [*installed, str(Path(os.__file__).parent)]


def side_files(sources: Sources, folder: Path, imported: Iterable[str]) -> dict[str, str]:
    """Hashes each module and file, other than its data, that a user's task used on being loaded."""
    libraries = tuple(f"{path}/" for path in _libraries())
    named = (
        getattr(sys.modules[name], "__dict__", {}).get("__file__")
        for name in imported
        if not name.startswith("evalsweep.")
    )
    modules = {
        file for file in named if isinstance(file, str) and Path(file).is_file() and not file.startswith(libraries)
    }
    # What lies elsewhere, such as time zones or credentials, belongs to the machine and not to the task.
    task_folders = tuple(f"{path}/" for path in (folder, *(Path(module).parent for module in modules)))
    data = {file for pattern in sources.patterns for file in glob.glob(pattern, recursive=True)}  # noqa: PTH207
    files = modules | {file for file in sources.opened - data if file.startswith(task_folders) and Path(file).is_file()}
    return {file: file_hash(Path(file)) for file in sorted(files)}


def _watch_files(sources: Sources, scratch: Path) -> None:
    """Notes the files that a user's own task code opens, which its definition does not name."""
    caches = [scratch, constants.HF_HOME, constants.HF_HUB_CACHE, datasets.config.HF_DATASETS_CACHE]
    ignored = tuple(f"{path}/" for path in (*_libraries(), *caches, "/proc", "/sys", "/dev", "/etc"))
    tempfile.tempdir = str(scratch)

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | Path) and arguments[2] & os.O_ACCMODE == os.O_RDONLY:
            path = str(Path(arguments[0]).absolute())
            if not path.startswith(ignored) and not path.endswith(".pyc") and Path(path).is_file():
                sources.opened.add(path)

    sys.addaudithook(note)
