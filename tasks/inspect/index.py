"""Finds Inspect's tasks by their names, from files alone, since importing Inspect takes seconds."""

import ast
import difflib
import fnmatch
import functools
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from evalsweep.tasks.definitions import Task
from evalsweep.tasks.dialogues.settings import DialogueSettings
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.harness.index import Entry
from evalsweep.tasks.redaction import without_secrets

PREFIX = "inspect:"
PACKAGE = "inspect_evals"
SANDBOX_REMEDY = (
    "Run it with Inspect itself. If it has an argument for a local sandbox, you can instead pass that with "
    "--task-arg, and --allow-code-execution, on a machine where the model's code can do no harm."
)

_INSTALL = "Install it: pip install 'evalsweep[inspect]'"


class _Listed(NamedTuple):
    """This is what `inspect_evals` says of a task's eval, which may have other tasks too."""

    file: Path
    has_sandbox: bool
    has_images: bool
    is_isolated: bool
    is_benchmark: bool


@functools.cache
def _listed() -> dict[str, _Listed]:
    spec = find_spec(PACKAGE)
    found = {}
    for file in sorted(Path(spec.origin).parent.glob("*/eval.yaml")) if spec and spec.origin else ():
        about = yaml.load(file.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        has_sandbox = bool((about.get("metadata") or {}).get("sandbox"))
        has_images = "Multimodal" in (about.get("group"), *(about.get("tags") or ()))
        for task in about["tasks"]:
            is_benchmark = task.get("kind", "benchmark") == "benchmark"
            found[task["name"]] = _Listed(file, has_sandbox, has_images, bool(about.get("isolated")), is_benchmark)
    return found


def entries() -> dict[str, Entry]:
    return {PREFIX + name: Entry("task", str(task.file), ["dialogue"]) for name, task in _listed().items()}


def why_refused(name: str) -> str | None:
    """Goes by what the task's eval says of itself. Only loading the task shows whether its data can be had."""
    task = _listed()[name.removeprefix(PREFIX)]
    reasons = {
        "needs a sandbox.": task.has_sandbox,
        "is of an eval that has images.": task.has_images,
        "needs packages that do not install beside the others'.": task.is_isolated,
        "tests its own eval, and not a model.": not task.is_benchmark,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def resolve(name: str, settings: DialogueSettings) -> Iterator[Task]:
    """Takes `inspect:NAME`, a pattern of such names, or `inspect:FILE.py@TASK`."""
    if not find_spec("inspect_ai"):
        raise InputError(f"{name} needs Inspect, which is not installed.", _INSTALL)
    wanted = name.removeprefix(PREFIX)
    path, _, function = wanted.rpartition("@") if ".py@" in wanted else (wanted, "", "")
    if path.endswith(".py"):
        file = Path(path).expanduser().absolute()
        for found in _in_file(file, function):
            yield _task(f"{PREFIX}{file.name}@{found}", found, file, file.parent, settings)
        return
    if not _listed():
        raise InputError(f"{name} needs {PACKAGE}, which is not installed.", _INSTALL)
    wanted = wanted.removeprefix(f"{PACKAGE}/")
    if not (matches := sorted(fnmatch.filter(_listed(), wanted))):
        near = difflib.get_close_matches(wanted.lower(), _listed(), n=3, cutoff=0.6)
        hint = f"Did you mean {', '.join(PREFIX + one for one in near)}? " if near else ""
        raise InputError(f"unknown task '{name}'.", f"{hint}`evalsweep tasks {PREFIX}` lists the names.")
    for match in matches:
        # Merely loading such a task may download gigabytes, or build an image.
        if _listed()[match].has_sandbox and not settings.allow_code_execution:
            raise InputError(f"{PREFIX}{match} needs a sandbox, which evalsweep does not start.", SANDBOX_REMEDY)
        yield _task(PREFIX + match, f"{PACKAGE}/{match}", None, _listed()[match].file.parent, settings)


def _task(name: str, registered: str, file: Path | None, folder: Path, settings: DialogueSettings) -> Task:
    arguments = dict(settings.task_args)
    # What is under `data_files` stays out of a task's hash.
    unhashed = {"file": file and str(file), "arguments": arguments, "may_run_code": settings.allow_code_execution}
    config: dict[str, Any] = {
        "dialogue": "inspect",
        "task": registered,
        "task_args": dict(sorted(without_secrets(arguments).items())),
        "libraries": ["inspect_ai", *([] if file else [PACKAGE])],
        "dataset_kwargs": {"data_files": unhashed},
    }
    return Task(name, config, folder)


def _in_file(file: Path, wanted: str) -> list[str]:
    """Returns the names of the file's tasks, or just that of the wanted one."""
    try:
        tree = ast.parse(file.read_bytes())
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.", "Check the path.") from None
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file} is not valid Python ({error}).", "Correct it.") from None
    names = []
    for function in (node for node in tree.body if isinstance(node, ast.FunctionDef)):
        for decorator in function.decorator_list:
            call = decorator if isinstance(decorator, ast.Call) else ast.Call(decorator, [], [])
            if ast.unparse(call.func).rpartition(".")[2] == "task":
                given = (keyword.value for keyword in call.keywords if keyword.arg == "name")
                names.append(next((str(one.value) for one in given if isinstance(one, ast.Constant)), function.name))
    if not names:
        raise InputError(f"{file} defines no task.", "Mark the function that returns one with @task.")
    if wanted and wanted not in names:
        raise InputError(f"{file} has no task {wanted}.", f"It has {', '.join(names)}.")
    return [wanted] if wanted else names
