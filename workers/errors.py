"""Tells what kind of failure an engine has had, and puts it into words."""

import re
from typing import Literal

from evalsweep.tasks.errors import InputError

Shortage = Literal["work", "cache", "taken"]
"""Says what lacked memory: the computing itself, vLLM's cache at its start, or a start on a partly taken GPU."""

_SHORTAGES: dict[Shortage, str] = {
    "cache": r"no available memory for the cache|larger than the available KV cache|no memory for the KV cache",
    "taken": r"Free memory on device .* on startup is less than",
    "work": r"MemoryError|out of memory|can(no|')t allocate memory|no available memory",
}


def shortage(error: BaseException) -> Shortage | None:
    """Reads the error's text, since torch raises a plain `RuntimeError` on a CPU, and vLLM wraps its workers'."""
    text = f"{type(error).__name__}: {error}"
    matched = next((kind for kind, signs in _SHORTAGES.items() if re.search(signs, text, re.IGNORECASE)), None)
    return matched or (shortage(error.__cause__) if error.__cause__ else None)


def is_out_of_memory(error: BaseException) -> bool:
    return shortage(error) is not None


def explain(error: BaseException) -> str:
    """Returns a short account of why something failed on a worker."""
    if isinstance(error, InputError):
        return error.cause
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"


def as_input_error(error: BaseException) -> InputError:
    """Returns an error that the driver can unpickle, whichever library raised this one."""
    return InputError(explain(error), error.remedy if isinstance(error, InputError) else "")
