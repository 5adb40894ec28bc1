"""Reads a sweep file, and `NAME=VALUE` flags."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.text_files import check_shape, read_text, too_deep

_MOST_BYTES, _MOST_VALUES = 1 << 20, 1_000_000


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """YAML would let a second `tasks:` replace the first without a word."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_whole(self, node: Any) -> Any:
        """YAML would read the range of steps 10:50 as a number in base 60."""
        return node.value if ":" in node.value else self.construct_yaml_int(node)


# A model may be named 2025-01-31.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole)


def read_sweep_file(path: Path) -> dict[str, Any]:
    if path.is_dir():
        raise InputError(f"{path} is a folder, not a sweep file.", f"Name a checkpoint with -c {path}.")
    text = read_text(path, _MOST_BYTES, None, None)
    try:
        settings = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line} is not valid YAML: {error.problem}.", "Correct the file.") from None
    except RecursionError:
        raise too_deep(path) from None
    except (yaml.YAMLError, ValueError):
        raise InputError(f"{path} is not YAML text.", "Save it as UTF-8.") from None
    check_shape(path, settings, _MOST_VALUES)
    if not isinstance(settings, dict):
        raise InputError(f"{path} is not a sweep file.", "It needs the lists `checkpoints` and `tasks`.")
    for entries in (settings.get("checkpoints"), settings.get("tasks")):
        if isinstance(entries, list):
            entries[:] = [_underscored(entry) if isinstance(entry, dict) else entry for entry in entries]
    return _underscored(settings)


def _underscored(settings: dict[Any, Any]) -> dict[str, Any]:
    return {str(name).replace("-", "_"): value for name, value in settings.items()}


def parse_pairs(flag: str, pairs: Iterable[str], *, as_text: bool = False) -> dict[str, Any]:
    """Values are JSON where they can be, and otherwise text."""
    settings = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals or not name.strip():
            raise InputError(f"{flag} takes NAME=VALUE, not '{pair}'.", "Repeat the flag for each setting.")
        if re.search(r",\s*\w+=", text) and not text.startswith(("{", "[", '"')):
            raise InputError(f"{flag} takes one setting at a time.", f"Repeat the flag: {flag} A=1 {flag} B=2.")
        settings[name.strip().replace("-", "_")] = text if as_text else _value(text)
    return settings


def _value(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return float(text) if re.fullmatch(r"-?\d*\.\d+", text) else text
