"""A task's YAML definition, read without running its code or importing lm-eval."""

import ast
import functools
import glob
import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import yaml

from evalsweep.tasks.errors import InputError, summarise
from evalsweep.tasks.keys import digest
from evalsweep.tasks.samples import freeze

Config = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Function:
    """A `!function module.name` reference, and the folder of the file that made it."""

    name: str
    folder: Path

    def file(self) -> Path | None:
        """The module's source: beside the YAML file, or else on the import path."""
        parts = self.name.split(".")[:-1]
        beside = self.folder / f"{'/'.join(parts)}.py"
        if beside.is_file():
            return beside
        spec, search = None, None
        for part in parts:
            if (spec := PathFinder.find_spec(part, search)) is None:
                return None
            search = list(spec.submodule_search_locations or [])
        return Path(spec.origin) if spec and spec.origin else None


@dataclass(frozen=True, slots=True)
class Task:
    name: str
    config: Config
    folder: Path
    """Where the definition lies."""

    def digest(self) -> str:
        """A hash of the config and of the modules that it names, whatever their location."""
        config = {key: value for key, value in self.config.items() if key not in ("tag", "task_alias", "num_fewshot")}
        if is_local_data(config.get("dataset_path")):
            del config["dataset_path"]
        settings = dict(config.pop("dataset_kwargs", None) or {})
        config["dataset_kwargs"] = {key: settings[key] for key in settings.keys() - {"data_files", "cache_dir"}}
        return digest(_comparable(config))

    def prompting(self) -> str:
        """A hash of the settings that decide what the model is asked, without those that score it."""
        scoring = ("filter_list", "metric_list", "process_results", "metadata", "dataset_path", "dataset_kwargs")
        config = {key: value for key, value in self.config.items() if key not in (*scoring, "task_alias")}
        return digest({key: freeze(walk(value, Function, lambda own: own.name)) for key, value in config.items()})

    def setting(self, name: str) -> Any:
        """An entry of its `metadata`, which is where lm-eval's format has room for settings of ours."""
        metadata = self.config.get("metadata")
        return metadata.get(name) if isinstance(metadata, dict) else None

    def mentions_hub_code(self) -> bool:
        """Whether a module that it names loads a metric through `evaluate`. The task itself may not use that part."""
        if self.config.get("unsafe_code"):
            return False
        functions: list[Function] = []
        walk(self.config, Function, functions.append)
        files = {file for function in functions if (file := function.file())}
        return any(re.search(rb"evaluate\.load\(|from evaluate import load", file.read_bytes()) for file in files)


@dataclass(frozen=True, slots=True)
class Group:
    name: str
    members: tuple["Task | Group", ...]
    aggregation: list[Config]
    """lm-eval's `aggregate_metric_list`. Empty if the group has no score of its own."""

    def tasks(self) -> list[Task]:
        found = [task for item in self.members for task in leaves(item)]
        return list({task.name: task for task in found}.values())

    def digest(self) -> str:
        return digest([self.name, _comparable(self.aggregation)])


def leaves(found: Task | Group) -> list[Task]:
    return found.tasks() if isinstance(found, Group) else [found]


def with_members(found: Task | Group) -> list[Task | Group]:
    members = found.members if isinstance(found, Group) else ()
    return [found, *(part for member in members for part in with_members(member))]


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    folder: Path


_Loader.add_constructor("!function", lambda loader, node: Function(loader.construct_scalar(node), loader.folder))


class Reader:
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
        loader = _Loader(path.read_bytes())
        loader.folder = path.parent
        config = loader.get_single_data()
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read ({summarise(error)}).", "Correct the file.") from None
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a task definition.", "It must be a YAML mapping with `task` or `group`.")
    return config


def define(name: str, config: Config, folder: Path) -> Task:
    """A task whose local data is named by absolute paths."""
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


FILE_FORMATS = ("json", "csv", "parquet", "text", "arrow")


def is_local_data(dataset_path: object) -> bool:
    return isinstance(dataset_path, str) and Path(dataset_path).is_absolute()


def _locator(folder: Path) -> Callable[[str], str]:
    def locate(pattern: str) -> str:
        """lm-eval looks in the working folder. We also look beside the YAML file."""
        if "://" in pattern:
            return pattern
        places = [str(base / Path(pattern).expanduser()) for base in (Path.cwd(), folder)]
        return next((place for place in places if glob.glob(place, recursive=True)), places[0])  # noqa: PTH207

    return locate


def walk(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Copy nested lists and dicts, changing each value of one type."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: walk(item, kind, change) for key, item in value.items()}
    if isinstance(value, list):
        return [walk(item, kind, change) for item in value]
    return value


def _comparable(value: Any) -> Any:
    """The order of a config's own keys means nothing. Below them it may: `doc_to_choice` can be a mapping."""
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    value = walk(value, Function, lambda function: [function.name, _code_digest(function.file())])
    if "dataset_kwargs" in value:
        value["dataset_kwargs"] = sorted(value["dataset_kwargs"].items())
    return {str(key): freeze(item) for key, item in value.items()}


def _code_digest(file: Path | None) -> list[str]:
    """The hashes of a module and of the modules beside it that it imports."""
    found: dict[Path, str] = {}
    waiting = [file] if file else []
    while waiting:
        path = waiting.pop()
        if path not in found and path.is_file():
            source = path.read_bytes()
            found[path] = hashlib.sha256(source).hexdigest()
            waiting += [path.with_name(f"{name}.py") for name in _imported_names(source)]
    return sorted(found.values())


@functools.cache
def _imported_names(source: bytes) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return set()  # Importing it will report the fault.
    names = [alias.name for node in nodes if isinstance(node, ast.Import | ast.ImportFrom) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    return {name.rpartition(".")[2] for name in names}
