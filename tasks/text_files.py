"""Reads text as people's programs save it, within limits that no real file comes near."""

import codecs
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evalsweep.tasks.errors import InputError

MOST_DEPTH = 32
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def check_size(path: Path, size: int, most: int) -> None:
    if size > most:
        raise InputError(f"{path} holds {size >> 20:,} MiB, over the limit of {most >> 20:,} MiB.", "Split it.")


def read_text(path: Path, most: int, encoding: str | None, notice: Callable[[str], None] | None) -> str:
    """With Unix line ends. `most` is in bytes. Without `notice`, text that is not Unicode is refused."""
    try:
        check_size(path, path.stat().st_size, most)
        with path.open("rb") as stream:
            content = stream.read(most + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.", "Check the path.") from None
    check_size(path, len(content), most)
    guessed = encoding or _guess(content)
    guessed = "utf-8" if guessed == "cp1252" and not notice else guessed
    try:
        text = content.decode(guessed)
    except LookupError:
        raise InputError(
            f"there is no encoding '{encoding}'.", "Name one such as utf-8, cp1251 or shift_jis."
        ) from None
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(f"{path}, line {line}, is not {guessed.upper()} text.", "Save it as UTF-8.") from None
    if guessed == "cp1252" and notice and not encoding:
        word = re.search(r"\w{0,20}[^\x00-\x7f]\w{0,20}", text)
        notice(f"{path} is not UTF-8, and is read as Windows-1252. If '{word and word[0]}' is wrong, save it as UTF-8.")
    # DOS programs end a file with Ctrl-Z, and files that were joined have several marks.
    text = re.sub(r"\r\r\n|\r\n?", "\n", text).replace("\ufeff", "").rstrip("\x1a\0")
    fenced = re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.DOTALL)  # As it is pasted from a chat.
    return fenced[1] if fenced else text


def _guess(content: bytes) -> str:
    if marked := next((name for mark, name in _MARKS if content.startswith(mark)), None):
        return marked
    even, odd = (content[start:4096:2].count(0) for start in (0, 1))
    if max(even, odd) > len(content[:4096]) // 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    try:
        content.decode()
    except UnicodeError:
        # Western text has its accents one or two at a time. Other alphabets, and damaged UTF-8, do not.
        if content.decode(errors="ignore").isascii() and not re.search(rb"[\xa1-\xff]{4}", content):
            return "cp1252"
    return "utf-8"


def check_shape(path: Path, value: Any, most: int) -> None:
    """`most` counts values. YAML's aliases can make billions of them from a few lines."""
    level, count = [value], 0
    for _ in range(MOST_DEPTH):
        nests = [own.values() if isinstance(own, dict) else own for own in level if isinstance(own, dict | list)]
        if (count := count + sum(map(len, nests))) > most:
            raise InputError(f"{path} has over {most:,} values, which is the limit.", "Split it.")
        if not (level := [item for nest in nests for item in nest]):
            return
    raise too_deep(path)


def too_deep(path: Path) -> InputError:
    return InputError(f"{path} is nested over {MOST_DEPTH} deep, which is the limit.", "Flatten it.")
