"""Formats the small pieces of text that several commands print."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from evalsweep.tasks.options import BUDGETS, DEFAULT_BUDGET

_ENDING = re.compile(r"^\D*$|(?<![a-z])(final|last|latest|best)(?![a-z])", re.IGNORECASE)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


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
    return model if checkpoint == model else f"{model}@{step if is_numbered(model, checkpoint, step) else checkpoint}"


def is_numbered(model: str, checkpoint: str, step: int | None) -> bool:
    """Tells whether a checkpoint is known by its step. A final save may have one, but shares it with another."""
    return step is not None and checkpoint != model and (str(step) in checkpoint or not _ENDING.search(checkpoint))


def amount(count: float) -> str:
    """Writes tokens as 4.19M, and FLOPs as 2.5e+18."""
    if count >= 1e15:
        return f"{count:.3g}"
    power = int(math.log10(max(float(f"{count:.3g}"), 1)) // 3)
    return f"{count / 1000**power:.3g}{('', 'k', 'M', 'B', 'T', 'Q')[power]}"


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


def spread(value: float | None, stderr: float | None, low: float | None, high: float | None) -> str:
    """Returns ± the standard error, or the 95% interval where that would mislead, as it does at 0 of 40."""
    if value is not None and low is not None and high is not None and low < high:
        reach = 2 * (stderr or 0)
        if not reach or value - reach < 0 <= low or high <= 1 < value + reach:
            return f"[{figure(low)}, {figure(high)}]"
    return "" if stderr is None else f"±{figure(stderr)}"


def budget(options: Mapping[str, Any]) -> int | None:
    """Returns the most tokens that an answer may have, or None for a task that writes none."""
    settings = options.get("gen")
    return None if settings is None else next((settings[name] for name in BUDGETS if name in settings), DEFAULT_BUDGET)


def describe_options(options: Mapping[str, Any], also: Collection[str] = ()) -> str:
    """`also` asks for the `budget`, and for `fewshot` even if it is 0."""
    if speed := options.get("speed"):
        settings = (f"{name}={value}" for name, value in speed.get("settings", {}).items())
        return ", ".join([f"{speed['prompt']} + {speed['answer']} tokens", *settings])
    shots = options.get("fewshot")
    parts = [f"{shots}-shot"] if shots or (shots == 0 and "fewshot" in also) else []
    if "budget" in also and budget(options):
        parts.append(f"up to {budget(options)} tokens")
    parts += [name for name in ("chat", "system") if options.get(name)]
    if temperature := options.get("gen", {}).get("temperature"):
        parts.append(f"T={temperature:g}")
    if "think" in options:
        parts.append("thinking" if options["think"] else "no thinking")
    if "repeats" in options:
        parts.append(f"{options['repeats']} repeats")
    parts += [f"{name}={value}" for name, value in options.get("task_args", {}).items() if len(str(value)) <= 24]
    if "baseline" in options:
        parts.append(f"against {options['baseline']}")
    if "judge" in options:
        parts.append(f"judged by {options['judge']}")
    if "length" in options:
        parts.append(f"length {options['length']}")
    if "limit" in options:
        parts.append(f"limit {options['limit']}")
    return ", ".join(parts)
