"""Reads text as people's programs save it, within limits that no real file comes near."""

import json
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from evalsweep.tasks.errors import InputError

MOST_DEPTH = 32
# This is how another alphabet, or damaged UTF-8, looks when it is read as Windows-1252.
_GARBLED = re.compile(rb"[\xa1-\xff]{4}|(?:[\xc2-\xdf]|[\xe0-\xf4][\x80-\xbf])[\x80-\xbf]")


def check_size(path: Path, size: int, most: int) -> None:
    if size > most:
        raise InputError(f"{path} holds {size >> 20:,} MiB, over the limit of {most >> 20:,} MiB.", "Split it.")


def read_text(path: Path, most: int, encoding: str | None = None, notice: Callable[[str], None] | None = None) -> str:
    """Returns the text with Unix line ends. `most` is in bytes. Only with `notice` may it be in Windows-1252."""
    try:
        check_size(path, path.stat().st_size, most)
        with path.open("rb") as stream:
            content = stream.read(most + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.", "Check the path.") from None
    check_size(path, len(content), most)
    try:
        text = content.decode(encoding) if encoding else _decode(path, content, notice)
    except LookupError:
        raise InputError(f"there is no encoding '{encoding}'.", "Name one such as cp1251 or shift_jis.") from None
    except UnicodeError:
        raise InputError(f"{path} is not {encoding} text.", "Save it as UTF-8, or name its encoding.") from None
    # DOS programs end a file with Ctrl-Z, and files that were joined have several marks.
    text = re.sub(r"\r\r\n|\r\n?", "\n", text).replace("\ufeff", "").rstrip("\x1a\0")
    fenced = re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.DOTALL)  # As it is pasted from a chat.
    return fenced[1] if fenced else text


def _decode(path: Path, content: bytes, notice: Callable[[str], None] | None) -> str:
    # It takes the first encoding that fits. A statistical detector would misread a few valid UTF-8 files.
    from bs4.dammit import UnicodeDammit

    logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # Its warning would come before our error, and say less.
    found = UnicodeDammit(content, user_encodings=[json.detect_encoding(content), "cp1252"])
    text, encoding = found.unicode_markup or "", found.original_encoding or "utf-8"
    if not text or (encoding.startswith("utf") and not found.contains_replacement_characters):
        return text
    if encoding != "cp1252" or not notice or _GARBLED.search(content):
        line = content.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        raise InputError(f"{path}, line {line}, is not UTF-8 text.", "Save it as UTF-8.")
    word = re.search(r"\w{0,20}[^\x00-\x7f]\w{0,20}", text)
    notice(f"{path} is not UTF-8, and is read as Windows-1252. If '{word and word[0]}' is wrong, save it as UTF-8.")
    return text


def check_shape(path: Path, value: Any, most: int) -> None:
    """Refuses more than `most` values, and deep nesting."""
    level, count = [value], 0
    for _ in range(MOST_DEPTH):
        nests = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if (count := count + sum(map(len, nests))) > most:
            raise InputError(f"{path} has over {most:,} values, which is the limit.", "Split it.")
        if not (level := [item for nest in nests for item in nest]):
            return
    raise too_deep(path)


def check_yaml(path: Path, content: str | bytes, most: int) -> None:
    """Does as `check_shape` before the document is built, since aliases can make billions of values of a few lines."""
    sizes: dict[str | None, int] = {}
    open_nodes: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            sizes[anchor] = count - before
        elif isinstance(event, yaml.AliasEvent):
            is_within_itself = any(anchor == event.anchor for anchor, _ in open_nodes)
            count += most + 1 if is_within_itself else sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.NodeEvent):
            if isinstance(event, yaml.CollectionStartEvent):
                open_nodes.append((event.anchor, count))
            count += 1
        if len(open_nodes) > MOST_DEPTH:
            raise too_deep(path)
        if count > most:
            raise InputError(f"{path} has over {most:,} values, which is the limit.", "Split it, or use fewer aliases.")


def too_deep(path: Path) -> InputError:
    return InputError(f"{path} is nested over {MOST_DEPTH} deep, which is the limit.", "Flatten it.")
