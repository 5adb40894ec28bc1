"""Defines a sample as it was put to the model, and the JSON form in which its document is kept."""

import base64
import datetime
import decimal
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from evalsweep.tasks.requests import Request


@dataclass(frozen=True, slots=True)
class Sample:
    doc_id: int
    doc: str
    """The processed document is kept frozen, and so is the right answer in `target`."""
    target: str
    requests: tuple[Request, ...]
    """They are in the order that the task's scorer expects. The repeats of a request follow it."""

    def request_keys(self) -> list[str]:
        return [request.key() for request in self.requests]


_TAG = "$evalsweep"
_THAW: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": set,
    "dict": dict,
    "bytes": base64.b64decode,
    "decimal": decimal.Decimal,
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": lambda parts: datetime.timedelta(*parts),
}


def freeze(value: object) -> str:
    """Returns JSON from which `thaw` restores the same types, since a scorer may tell a date from its text."""
    return json.dumps(_tagged(value), separators=(",", ":"))


def thaw(text: str) -> Any:
    return json.loads(text, object_hook=lambda part: _THAW[part[_TAG]](part["value"]) if _TAG in part else part)


def _tagged(value: Any) -> Any:
    def tag(kind: str, content: object) -> dict[str, object]:
        return {_TAG: kind, "value": content}

    match value:
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [_tagged(item) for item in value]
        case Mapping() if all(isinstance(key, str) and key != _TAG for key in value):
            return {key: _tagged(item) for key, item in value.items()}
        case Mapping():
            return tag("dict", [[_tagged(key), _tagged(item)] for key, item in value.items()])
        case tuple():
            return tag("tuple", _tagged(list(value)))
        case set():
            return tag("set", _tagged(sorted(value, key=repr)))
        case bytes():
            return tag("bytes", base64.b64encode(value).decode())
        case decimal.Decimal():
            return tag("decimal", str(value))
        case datetime.datetime():
            return tag("datetime", value.isoformat())
        case datetime.date() | datetime.time():
            return tag(type(value).__name__, value.isoformat())
        case datetime.timedelta():
            return tag("timedelta", [value.days, value.seconds, value.microseconds])
    if hasattr(value, "tolist"):
        return _tagged(value.tolist())
    raise TypeError(f"a value of type {type(value).__name__} cannot be stored")
