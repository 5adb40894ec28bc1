"""Defines the error that a user can put right."""

import os
import re
import sysconfig
import traceback
from pathlib import Path
from typing import Self

from evalsweep.tasks.redaction import redact


class InputError(Exception):
    """Reports something that the user can put right, such as a misspelt task or a checkpoint that lacks a file.

    Its text is the `cause`, and on the next line the `remedy`.
    """

    def __init__(self, cause: str = "", remedy: str = "") -> None:
        super().__init__(f"{cause}\n{remedy}" if remedy else cause)
        self.cause = cause
        self.remedy = remedy

    def prefixed(self, prefix: str) -> Self:
        """Returns the same error with words before its cause, which say where it arose."""
        return type(self)(prefix + self.cause, self.remedy)

    def on_one_line(self) -> str:
        return f"{self.cause} {self.remedy}".strip()


class Unsuited(InputError):
    """A task cannot be put to this checkpoint. It might be to another, so the rest of the sweep goes on."""


def summarise(error: BaseException) -> str:
    """Returns one line about an exception from a dependency or from a user's code."""
    text = redact(" ".join(str(error).split()))
    if len(text) > 300:
        text = text[:297] + "..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


HUB_CODE_REMEDY = "To download and run its metric through `evaluate`, pass --trust-remote-code."


def needs_hub_code(message: str) -> bool:
    """Tells whether this is how `evaluate` fails when it may not download a metric."""
    return "Couldn't find a module script" in message


def located(error: BaseException) -> str:
    """Returns the summary, with the place in the user's own code where it arose, if there is one."""
    return summarise(error) + place_in_trace("".join(traceback.format_exception(error)))


def place_in_trace(trace: str) -> str:
    """Returns words that name the last frame which lies in no library, or nothing if all do."""
    ours = [str(Path(__file__).parent.parent / part) for part in ("orchestrator", "tasks", "workers")]
    libraries = (*ours, *map(os.path.realpath, ours), sysconfig.get_path("stdlib"), "<")
    frames = re.findall(r'File "([^"\n]+)", line (\d+)', trace)
    own = [(file, line) for file, line in frames if not file.startswith(libraries) and "-packages/" not in file]
    return " in {}, line {}".format(*own[-1]) if own else ""
