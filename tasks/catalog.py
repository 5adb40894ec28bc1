"""Turns the names that users give into tasks and groups, as lm-eval's task manager would."""

import difflib
import fnmatch
import re
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from evalsweep.tasks.definitions import Config, Group, Task, leaves
from evalsweep.tasks.dialogues.settings import DialogueSettings
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.harness.configs import ConfigReader, define
from evalsweep.tasks.harness.index import Entry, harness_folder, harness_index, scan, yaml_files
from evalsweep.tasks.inspect import index as inspect_index
from evalsweep.tasks.options import resolve_sampling
from evalsweep.tasks.questions import tables
from evalsweep.tasks.questions.task import define as define_file

HARNESS = "lm-eval|"
"""Before a name, this picks lm-eval's task where we have one of the same name."""
_BUILTIN = Path(__file__).resolve().with_name("builtin")
_LIGHTEVAL = re.compile(r"(?:lighteval\|)?([^|]+)((?:\|\d+){0,2})")
_GROUP_FIELDS = ("group", "group_alias", "task", "aggregate_metric_list", "metadata")


class Catalog:
    def __init__(self, include_paths: Sequence[Path] = ()) -> None:
        self._reader = ConfigReader()
        self.faults: list[InputError] = []
        """These say why files on the include paths could not be read."""
        self.notices: list[str] = []
        self._further: dict[str, dict[str, list[Any]]] = {}
        self._user_entries: dict[str, Entry] = {}
        for path in include_paths:
            if not path.is_dir():
                raise InputError(
                    f"--include-path {path} is not a folder.", "Name the folder that holds your task files."
                )
            self._user_entries |= scan(yaml_files(path.resolve()), self.faults)

    @cached_property
    def entries(self) -> dict[str, Entry]:
        return self._harness | self._builtin | self._user_entries

    @cached_property
    def listed(self) -> dict[str, Entry]:
        """Adds Inspect's tasks, which a pattern matches only if it begins with their prefix."""
        return self.entries | inspect_index.entries()

    @cached_property
    def _harness(self) -> dict[str, Entry]:
        return harness_index()

    @cached_property
    def _builtin(self) -> dict[str, Entry]:
        return scan(sorted(map(str, _BUILTIN.glob("[!_]*.yaml"))), [])

    def resolve(
        self, name: str, reading: Mapping[str, Any] | None = None, settings: DialogueSettings | None = None
    ) -> list[Task | Group]:
        """Takes a name, a pattern, or the path of a YAML file or of questions. `reading` says how to read those."""
        settings = settings or DialogueSettings()
        if name.startswith(inspect_index.PREFIX):
            return list(inspect_index.resolve(name, settings))
        prefix = HARNESS if name.startswith(HARNESS) else ""
        name = name.removeprefix(prefix)
        if not prefix and (entry := self._find_builtin(name)):
            config = self._reader.read(Path(entry.path))
            return [define(config["task"], config, _BUILTIN)]
        if self._find(name):
            return self._build(name, {}, ())
        if Path(name).suffix.lower() in (*tables.SUFFIXES, ".xlsx", ".xls", ".ods"):
            return [self._questions(Path(name).expanduser(), reading or {}, settings)]
        if name.lower().endswith((".yaml", ".yml")) and Path(name).is_file():
            self._reader.read(Path(name).resolve())  # It raises what is wrong with the file.
            scanned = scan([str(Path(name).resolve())], self.faults)
            if defined := {key: entry for key, entry in scanned.items() if entry.kind != "tag"}:
                self._user_entries |= defined
                return self._build(next(iter(defined)), {}, ())
        if matches := sorted(fnmatch.filter(self.entries, name)):
            return [item for match in matches for item in self.resolve(prefix + match)]
        raise self._unknown(name)

    def further_columns(self, task: Task | Group) -> dict[str, list[Any]] | None:
        """Returns the columns of a file of questions that its documents lack, and None for any other task."""
        if not isinstance(task, Task) or not task.setting("questions"):
            return None
        return self._further.get(_file_key(task))

    def why_refused(self, name: str) -> str | None:
        """Returns why the task cannot be run, as far as its definition shows."""
        try:
            if name.startswith(inspect_index.PREFIX):
                return inspect_index.why_refused(name)
            for task in (task for item in self.resolve(name) for task in leaves(item)):
                check_supported(task, allow_code_execution=True)
                if task.config.get("output_type", "generate_until") == "generate_until":
                    resolve_sampling(task.config.get("generation_kwargs") or {}, {})
        except InputError as error:
            return error.cause.removeprefix(f"{name} ")
        return None

    def _find(self, name: str) -> Entry | None:
        """Within a group, a name means what it does to lm-eval."""
        return self._user_entries.get(name) or self._harness.get(name) or self._builtin.get(name)

    def _find_builtin(self, name: str) -> Entry | None:
        """Finds one of our own tasks, also as lighteval spells it, with the number of examples."""
        if name in self._user_entries or not (match := _LIGHTEVAL.fullmatch(name)):
            return None
        entry = self._builtin.get({"math_500": "math500"}.get(match[1], match[1]))
        if entry and int(match[2].split("|")[1] if match[2] else 0):
            raise InputError(f"{match[1]} takes no examples.", f"Write {match[1]}|0, or just {match[1]}.")
        return entry

    def _questions(self, path: Path, reading: Mapping[str, Any], settings: DialogueSettings) -> Task:
        if path.suffix.lower() not in tables.SUFFIXES:
            raise InputError(f"{path} is a spreadsheet.", "Save its sheet as CSV.")
        if not path.is_file():
            raise InputError(f"the file {path} does not exist.", "Check the path.")
        definition = define_file(path, reading, settings)
        self.notices += definition.notices
        config = self._reader.read(_BUILTIN / definition.template) if definition.template else {}
        # Under the name of a benchmark, its scores would be taken for that one's.
        name = path.name if self._find(path.stem) else path.stem
        task = Task(name, config | definition.config | {"task": name}, _BUILTIN)
        self._further[_file_key(task)] = definition.further
        return task

    def _unknown(self, name: str, where: str = "") -> InputError:
        if self.faults:
            return self.faults[0].prefixed(f"unknown task '{name}'{where}, perhaps because ")
        near = difflib.get_close_matches(name.lower(), self.entries, n=3, cutoff=0.7)
        hint = f"Did you mean {', '.join(near)}? " if near else ""
        return InputError(
            f"unknown task '{name}'{where}.", f"{hint}`evalsweep tasks` lists the names; --include-path adds your own."
        )

    def _build(self, name: str, overrides: Config, parents: tuple[str, ...]) -> list[Task | Group]:
        entry = self._find(name)
        assert entry
        if name in parents:
            raise InputError(f"the group {name} contains itself.", f"Remove the loop from {entry.path}.")
        if entry.kind == "tag":
            return [item for member in sorted(entry.detail) for item in self._build(member, overrides, parents)]
        path = Path(entry.path)
        config = self._reader.read(path)
        if entry.kind == "group":
            return [self._group(name, config, overrides, path.parent, parents)]
        return [define(name, config | overrides, path.parent)]

    def _group(self, name: str, config: Config, overrides: Config, folder: Path, parents: tuple[str, ...]) -> Group:
        inherited = {key: value for key, value in config.items() if key not in _GROUP_FIELDS} | overrides
        parents = (*parents, name)
        members: list[Task | Group] = []
        listed = config.get("task") or []
        for item in listed if isinstance(listed, list) else [listed]:
            settings = dict(item) if isinstance(item, dict) else {"task": item}
            kind = "group" if "group" in settings else "task"
            member = str(settings.pop(kind, None))
            if self._find(member):
                members += self._build(member, inherited | settings, parents)
            elif kind == "group":
                members.append(self._group(f"{name}::{member}", settings, inherited, folder, parents))
            elif (inherited | settings).keys() & {"dataset_path", "custom_dataset"}:
                members.append(define(f"{name}::{member}", inherited | settings, folder))
            else:
                raise self._unknown(member, f" in the group {name}")
        if not members:
            raise InputError(f"the group {name} has no tasks.", "List them under `task`.")
        aggregation = config.get("aggregate_metric_list") or []
        aggregation = aggregation if isinstance(aggregation, list) else [aggregation]
        if not all(isinstance(entry, dict) and "metric" in entry for entry in aggregation):
            raise InputError(
                f"the group {name} has a faulty aggregate_metric_list.", "Write its entries as {metric: acc}."
            )
        group = Group(name, tuple(members), aggregation)
        # Scores are matched to a group's members by name.
        configs = {task.name: task.config for task in group.tasks()}
        for task in (task for member in members for task in leaves(member)):
            if _without_alias(task.config) != _without_alias(configs[task.name]):
                raise InputError(
                    f"the group {name} has {task.name} twice, with different settings.",
                    "Define one under another name.",
                )
        return group


def _file_key(task: Task) -> str:
    """One file that is read in two ways may have other rows and further columns in each."""
    return repr(task.config["dataset_kwargs"]["data_files"])


def _without_alias(config: Config) -> Config:
    return {key: value for key, value in config.items() if key not in ("task_alias", "group_alias")}


def is_user_defined(task: Task) -> bool:
    return _is_users(task.folder.absolute())


@cache
def _is_users(folder: Path) -> bool:
    return not folder.resolve().is_relative_to(harness_folder().resolve()) and folder != _BUILTIN


def check_supported(task: Task, *, allow_code_execution: bool = False) -> None:
    """Refuses a task that we could only score wrongly or unsafely."""
    if task.config.get("doc_to_image") or task.config.get("doc_to_audio"):
        raise InputError(f"{task.name} needs images or audio.", "evalsweep runs text tasks only; leave it out.")
    if task.config.get("unsafe_code") and not allow_code_execution:
        raise InputError(
            f"{task.name} runs code that the model writes.",
            "Pass --allow-code-execution, on a machine where such code can do no harm.",
        )
