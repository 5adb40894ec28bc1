"""Describes a task and a group, and hashes their definitions."""

import ast
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from evalsweep.tasks.keys import digest
from evalsweep.tasks.redaction import without_secrets
from evalsweep.tasks.revisions import file_hash, revision_hash
from evalsweep.tasks.samples import freeze

Config = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Function:
    """Holds a `!function module.name` reference, and the folder of the file that made it."""

    name: str
    folder: Path

    def file(self) -> Path | None:
        """Finds the module's source beside the YAML file, or else on the import path."""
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
    """The definition lies in this folder."""

    def digest(self) -> str:
        """Hashes the config and the modules that it names, whatever their location."""
        config = {key: value for key, value in self.config.items() if key not in ("tag", "task_alias", "num_fewshot")}
        if is_local_data(config.get("dataset_path")):
            del config["dataset_path"]
        settings = without_secrets(config.pop("dataset_kwargs", None) or {})
        config["dataset_kwargs"] = {key: settings[key] for key in settings.keys() - {"data_files", "cache_dir"}}
        return digest(_comparable(config))

    @property
    def is_dialogue(self) -> bool:
        """Tells whether its requests follow from earlier answers, so that they are known only as it runs."""
        return "dialogue" in self.config

    def prompting(self) -> str:
        """Hashes the settings that decide what the model is asked, without those that score it."""
        scoring = ("filter_list", "metric_list", "process_results", "metadata", "dataset_path", "dataset_kwargs")
        config = {key: value for key, value in self.config.items() if key not in (*scoring, "task_alias")}
        named = walk(config, Function, lambda function: function.name)
        return digest({key: freeze(value) for key, value in named.items()})

    def setting(self, name: str) -> Any:
        """Returns an entry of its `metadata`, which is where lm-eval's format has room for settings of ours."""
        metadata = self.config.get("metadata")
        return metadata.get(name) if isinstance(metadata, dict) else None

    def modules(self) -> list[str]:
        """Returns the files of code that its hash covers."""
        functions: list[Function] = []
        walk(self.config, Function, functions.append)
        return [str(path) for function in functions for path in _code_files(function.file())]

    def mentions_hub_code(self) -> bool:
        """Tells whether a module that it names loads a metric through `evaluate`, which the task may not use."""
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
    """This is lm-eval's `aggregate_metric_list`. It is empty if the group has no score of its own."""

    def tasks(self) -> list[Task]:
        return list({task.name: task for member in self.members for task in leaves(member)}.values())

    def digest(self) -> str:
        return digest([self.name, _comparable(self.aggregation)])


def leaves(item: Task | Group) -> list[Task]:
    return item.tasks() if isinstance(item, Group) else [item]


def with_members(item: Task | Group) -> list[Task | Group]:
    members = item.members if isinstance(item, Group) else ()
    return [item, *(part for member in members for part in with_members(member))]


def is_local_data(dataset_path: object) -> bool:
    return isinstance(dataset_path, str) and Path(dataset_path).is_absolute()


def walk(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Copies nested lists and dicts, changing each value of one type."""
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
    return sorted(map(file_hash, _code_files(file)))


def _code_files(file: Path | None) -> set[Path]:
    """Returns a module and the modules beside it that it imports."""
    found: set[Path] = set()
    waiting = [file] if file else []
    while waiting:
        path = waiting.pop()
        if path not in found and path.is_file():
            found.add(path)
            if not revision_hash(path):
                waiting += [path.with_name(f"{name}.py") for name in _imported_names(path.read_bytes())]
    return found


@functools.cache
def _imported_names(source: bytes) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return set()  # Importing it will report the fault.
    names = [alias.name for node in nodes if isinstance(node, ast.Import | ast.ImportFrom) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    return {name.rpartition(".")[2] for name in names}
