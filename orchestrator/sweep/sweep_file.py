"""Reads a sweep file, and `NAME=VALUE` flags.

YAML and JSON take `010`, `1.10` and `no` for numbers or booleans. So the settings that are text are listed here, and
keep their spelling.
"""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.redaction import is_secret, redact
from evalsweep.tasks.text_files import check_shape, check_yaml, read_text, too_deep
from evalsweep.workers.storage import addresses

_MOST_BYTES, _MOST_VALUES = 1 << 20, 1_000_000
_SCALAR_TAGS = ("bool", "float", "int", "null", "timestamp", "value", "merge")
_TEXT_SETTINGS = re.compile(
    "checkpoints|tasks|path|name|model|tokenizer|base|engine|system|think_start|think_end|columns|tag|data_dir"
    "|include_path|stage|judge|judge_engine|rubric|baseline|references"
)
_TEXT_ARGUMENTS = re.compile(
    r"label|model|url|flags|binary|until|stop|pretrained|tokenizer|peft|subfolder"
    r"|(?!(enable|disable|use|skip|max|num)_)(\w+_)?(name|dir|path|revision)"
)
"""These are text among the settings of an engine or of generation, and in lm-eval's `--model_args`."""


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


# A scalar stays a node until `_settings` knows which setting it is.
for _tag in _SCALAR_TAGS:
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node)


def read_sweep_file(path: Path) -> dict[str, Any]:
    addresses.refuse(path, "a sweep file", "Copy it here. To name checkpoints, use -c.")
    if path.is_dir():
        raise InputError(f"{path} is a folder, not a sweep file.", f"Name a checkpoint with -c {path}.")
    text = read_text(path, _MOST_BYTES)
    try:
        check_yaml(path, text, _MOST_VALUES)
        document = yaml.load(text, _Loader)
        check_shape(path, document, _MOST_VALUES)
        if not isinstance(document, dict):
            raise InputError(f"{path} is not a sweep file.", "It needs the lists `checkpoints` and `tasks`.")
        return _settings(document)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line} is not valid YAML: {error.problem}.", "Correct the file.") from None
    except RecursionError:
        raise too_deep(path) from None
    except (yaml.YAMLError, ValueError):
        raise InputError(f"{path} is not YAML text.", "Save it as UTF-8.") from None


def _settings(mapping: dict[Any, Any]) -> dict[str, Any]:
    """Resolves the top of a sweep file, or the entry of a checkpoint or a task."""
    settings: dict[str, Any] = {}
    for key, value in mapping.items():
        name = str(_text(key)).replace("-", "_")
        if name in ("checkpoints", "tasks") and isinstance(value, list | dict):
            entries = value if isinstance(value, list) else [value]
            settings[name] = [_settings(entry) if isinstance(entry, dict) else _text(entry) for entry in entries]
        elif name == "judge" and isinstance(value, dict):
            settings[name] = _settings(value)
        elif name.removeprefix("judge_") in ("engine_args", "gen") and isinstance(value, dict):
            settings[name] = {_text(part): _argument(str(_text(part)), item) for part, item in value.items()}
        else:
            settings[name] = _text(value) if _TEXT_SETTINGS.fullmatch(name) else _typed(value)
    return settings


def _argument(name: str, value: Any) -> Any:
    if name == "label" and isinstance(value, yaml.ScalarNode) and value.tag.endswith(("int", "float")):
        return as_typed(name, value.value, _value(value.value))
    return _text(value) if _is_text(name) else _typed(value)


def _text(value: Any) -> Any:
    """Resolves scalars as they were spelled. Only `null`, or nothing at all, leaves text unset."""
    return _resolve(value, lambda node: None if node.value.lower() in ("", "null") else node.value)


def _typed(value: Any) -> Any:
    """Resolves scalars by YAML's rules, but 010 is ten, and dates and the range of steps 10:50 stay text."""

    def construct(node: yaml.ScalarNode) -> Any:
        if node.tag.endswith("int") and re.fullmatch(r"[-+]?0\d+", node.value):
            return int(node.value)
        stays = node.tag.endswith(("timestamp", "value", "merge")) or (node.tag.endswith("int") and ":" in node.value)
        return node.value if stays else yaml.SafeLoader("").construct_object(node)

    return _resolve(value, construct)


def _resolve(value: Any, construct: Callable[[yaml.ScalarNode], Any]) -> Any:
    if isinstance(value, dict):
        return {_resolve(key, construct): _resolve(item, construct) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return type(value)(_resolve(item, construct) for item in value)
    return construct(value) if isinstance(value, yaml.ScalarNode) else value


def _is_text(name: str) -> bool:
    return bool(_TEXT_ARGUMENTS.fullmatch(name.replace("-", "_")))


def as_typed(name: str, text: str, parsed: Any) -> Any:
    """Returns an engine or generation setting: what a parser made of it, or its spelling if the setting is text."""
    if not _is_text(name) or isinstance(parsed, str | None):
        return parsed
    if name == "label":
        # Stored engine keys hold a label such as 7 or 1.5 as a number, which loses nothing of its spelling.
        return parsed if type(parsed) in (int, float) and json.dumps(parsed) == text and text[-1].isdigit() else text
    return parsed if isinstance(parsed, list | tuple) else text


def parse_pairs(flag: str, pairs: Iterable[str], *, as_text: bool = False) -> dict[str, Any]:
    """Reads `NAME=VALUE` flags. A value is JSON where it can be, unless its setting is text."""
    settings = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        name = name.strip().replace("-", "_")
        if not equals or not name:
            # Whatever follows the name of a secret may be that secret.
            word = re.split(r"[\s:]", pair, maxsplit=1)[0]
            shown = f"{word} ..." if is_secret(word) and word != pair else redact(pair)
            raise InputError(f"{flag} takes NAME=VALUE, not '{shown}'.", "Repeat the flag for each setting.")
        if re.search(r",\s*\w+=", text) and not text.startswith(("{", "[", '"')):
            raise InputError(f"{flag} takes one setting at a time.", f"Repeat the flag: {flag} A=1 {flag} B=2.")
        settings[name] = text if as_text else as_typed(name, text, _value(text))
    return settings


def _value(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return float(text) if re.fullmatch(r"-?\d*\.\d+", text) else text
