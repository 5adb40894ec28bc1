"""Formats the small pieces of text that several commands print."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spells out control characters, so that a model's output cannot drive the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def labelled(kind: str, message: str) -> str:
    """Returns `error: the cause`, with the remedy aligned beneath it."""
    return f"{kind}: " + f"\n{' ' * (len(kind) + 2)}".join(map(printable, message.split("\n")))


def relative(message: str) -> str:
    """Gives the message's paths from the working folder, where they lie in it."""
    return message if Path.cwd().parent == Path.cwd() else message.replace(f"{Path.cwd()}/", "")


def size(count: float) -> str:
    power = min(4, int(math.log(max(count, 1), 1000)))
    return f"{count / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def label(model: str, checkpoint: str, step: int | None) -> str:
    """Returns a checkpoint's name as queries give it."""
    return model if checkpoint == model else f"{model}@{checkpoint if step is None else step}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if not minutes:
        return f"{rest}s"
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def figure(value: float | None) -> str:
    if value is None:
        return "n/a"
    if abs(value) < 100:
        return f"{value:.4f}"
    return f"{value:.1f}" if abs(value) < 1e6 else f"{value:.3e}"


def describe_options(options: Mapping[str, Any]) -> str:
    if speed := options.get("speed"):
        settings = (f"{name}={value}" for name, value in speed.get("settings", {}).items())
        return ", ".join([f"{speed['prompt']} + {speed['answer']} tokens", *settings])
    parts = [f"{options['fewshot']}-shot"] if options.get("fewshot") else []
    parts += [name for name in ("chat", "system") if options.get(name)]
    if temperature := options.get("gen", {}).get("temperature"):
        parts.append(f"T={temperature:g}")
    if "think" in options:
        parts.append("thinking" if options["think"] else "no thinking")
    if "repeats" in options:
        parts.append(f"{options['repeats']} repeats")
    if "length" in options:
        parts.append(f"length {options['length']}")
    if "limit" in options:
        parts.append(f"limit {options['limit']}")
    return ", ".join(parts)
