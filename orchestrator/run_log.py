"""Writes and reads a run's log, in which the driver's own lines stand among the output of its other processes."""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path

from evalsweep.orchestrator.text import printable, without_colour
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.redaction import redact
from evalsweep.workers.process.child import open_log

_OWN_LINE = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d evalsweep: ")
_LONGEST_LINE = 1 << 20


class RunLog:
    """The file is made by its first line, so a rerun that has nothing to say leaves none."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def write(self, text: str) -> None:
        lines = (f"{time.strftime('%Y-%m-%d %H:%M:%S')} evalsweep: {line}\n" for line in redact(text).split("\n"))
        with contextlib.suppress(OSError), open_log(self._path) as stream:  # The disk may be full.
            stream.write("".join(lines).encode(errors="backslashreplace"))

    def new_lines(self, *, is_final: bool) -> Iterator[str]:
        """Yields the lines that have come since the last call, as text that cannot drive a terminal.

        A line that is still being written is left for the next call, unless this one `is_final`.
        """
        try:
            # A network filesystem shows another host's writes only to a file that is opened anew.
            stream = self._path.open("rb")
        except FileNotFoundError:
            return
        except OSError as error:
            raise InputError(f"{self._path} cannot be read: {error.strerror}.", "Check its permissions.") from None
        with stream:
            stream.seek(self._offset)
            while line := stream.readline(_LONGEST_LINE):
                if not (is_final or line.endswith(b"\n") or len(line) == _LONGEST_LINE):
                    return
                self._offset += len(line)
                text = without_colour(line.decode(errors="backslashreplace")).strip("\r\n")
                # A progress bar draws itself again after each carriage return.
                yield from (printable(part.expandtabs()) for part in text.split("\r"))


def is_own(line: str) -> bool:
    """Tells the driver's progress, notices and errors from what engines and tasks have printed."""
    return bool(_OWN_LINE.match(line))
