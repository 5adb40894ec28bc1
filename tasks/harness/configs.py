"""Reads definitions in lm-eval's YAML format, without running their code or importing lm-eval."""

import glob
from collections.abc import Callable
from pathlib import Path

import yaml

from evalsweep.tasks.definitions import Config, Function, Task, walk
from evalsweep.tasks.errors import InputError, summarise
from evalsweep.tasks.text_files import check_shape, check_size, check_yaml

FILE_FORMATS = ("json", "csv", "parquet", "text", "arrow")
_MOST_BYTES, _MOST_VALUES = 16 << 20, 1_000_000


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    folder: Path


_Loader.add_constructor("!function", lambda loader, node: Function(loader.construct_scalar(node), loader.folder))


class ConfigReader:
    """Reads definitions with their includes. Thousands of files share a few templates, so each is parsed once."""

    def __init__(self) -> None:
        self._read: dict[Path, Config] = {}

    def read(self, path: Path, parents: tuple[Path, ...] = ()) -> Config:
        if path in parents:
            raise InputError(f"{path} includes itself.", "Remove the loop from its `include`.")
        if path not in self._read:
            config = _parse(path)
            includes = config.pop("include", [])
            merged: Config = {}
            for include in includes if isinstance(includes, list) else [includes]:
                merged |= self.read((path.parent / str(include)).resolve(), (*parents, path))
                merged.pop("task_list", None)
            self._read[path] = merged | config
        return dict(self._read[path])


def _parse(path: Path) -> Config:
    try:
        check_size(path, path.stat().st_size, _MOST_BYTES)
        content = path.read_bytes()
        if "lm_eval" not in path.parts:  # Its own 14,000 files are sound, and checking them would take seconds.
            check_yaml(path, content, _MOST_VALUES)
        loader = _Loader(content)
        loader.folder = path.parent
        config = loader.get_single_data()
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read ({summarise(error)}).", "Correct the file.") from None
    check_shape(path, config, _MOST_VALUES)
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a task definition.", "It must be a YAML mapping with `task` or `group`.")
    return config


def define(name: str, config: Config, folder: Path) -> Task:
    """Returns a task whose local data is named by absolute paths."""
    config = {key: value for key, value in config.items() if key not in ("tag", "group", "task_list")}
    config["task"] = name
    if isinstance(path := config.get("dataset_path"), str) and Path(path).is_dir():
        config["dataset_path"] = str(Path(path).absolute())
    settings = config.get("dataset_kwargs")
    if not isinstance(settings, dict | None):
        raise InputError(f"{name} has a faulty dataset_kwargs.", "Write it as a mapping of `load_dataset`'s arguments.")
    if config.get("dataset_path") in FILE_FORMATS and isinstance(settings, dict) and "data_files" in settings:
        config["dataset_kwargs"] = settings | {"data_files": walk(settings["data_files"], str, _locator(folder))}
    return Task(name, config, folder)


def _locator(folder: Path) -> Callable[[str], str]:
    def locate(pattern: str) -> str:
        if "://" in pattern:
            return pattern
        # lm-eval looks in the working folder. We also look beside the YAML file.
        places = [str(base / Path(pattern).expanduser()) for base in (Path.cwd(), folder)]
        return next((place for place in places if glob.glob(place, recursive=True)), places[0])  # noqa: PTH207

    return locate
