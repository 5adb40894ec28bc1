"""Finds which file defines each task, group and tag."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterable
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.harness.configs import ConfigReader
from evalsweep.tasks.keys import digest


class Entry(NamedTuple):
    kind: Literal["task", "group", "tag"]
    path: str
    detail: list[str]
    """It holds a task's output type, or a tag's members."""


def harness_folder() -> Path:
    spec = find_spec("lm_eval")
    assert spec and spec.origin, "lm-eval is a dependency"
    return Path(spec.origin).parent / "tasks"


def scan(files: Iterable[str], faults: list[InputError]) -> dict[str, Entry]:
    """Indexes definitions by lm-eval's rules: of two with one name, the first in path order counts."""
    index: dict[str, Entry] = {}
    reader = ConfigReader()
    for file in files:
        try:
            config = reader.read(Path(file))
        except InputError as error:
            faults.append(error)
            continue
        kind: Literal["task", "group"] = "group" if "group" in config and "class" not in config else "task"
        name = config.get(kind)
        if not isinstance(name, str) or name in index:
            continue
        detail = [] if kind == "group" or "class" in config else [config.get("output_type", "generate_until")]
        index[name] = Entry(kind, file, detail)
        tags = (config.get("tag") or []) if kind == "task" else []
        for tag in tags if isinstance(tags, list) else [tags]:
            if (entry := index.setdefault(str(tag), Entry("tag", "", []))).kind == "tag":
                entry.detail.append(name)
    return index


def yaml_files(root: Path) -> list[str]:
    files = []
    for folder, children, names in os.walk(root):
        children[:] = [child for child in children if child not in ("__pycache__", ".ipynb_checkpoints")]
        files += [f"{folder}/{name}" for name in names if name.endswith(".yaml")]
    return sorted(files)


def harness_index() -> dict[str, Entry]:
    """Indexes lm-eval's tasks. Reading its 14,000 files takes seconds, so the index is kept in the user's cache."""
    root = harness_folder()
    # An installed copy changes only with its version. In a checkout people add and edit tasks.
    installed = root.parent.parent.name in ("site-packages", "dist-packages")
    watched = root.iterdir() if installed else map(Path, yaml_files(root))
    state = [str(root), version("lm_eval"), sorted((path.name, path.stat().st_mtime_ns) for path in watched)]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "evalsweep"
    cached = cache / f"task-index-{digest(state)}.json"
    with contextlib.suppress(OSError, ValueError):
        return {name: Entry(*entry) for name, entry in json.loads(cached.read_bytes()).items()}
    index = scan(yaml_files(root), [])
    with contextlib.suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        draft = cache / f".{uuid.uuid4().hex}"
        draft.write_text(json.dumps(index))
        draft.replace(cached)
    return index
