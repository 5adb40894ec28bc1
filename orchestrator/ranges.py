"""Reads spans of time, moments, steps and tokens, as flags and sweep files give them. Each raises `ValueError`."""

import datetime
import re
import time
from typing import Any


def seconds(value: Any) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", str(value))
    if not match or not float(match[1]):
        raise ValueError("give a time above 0, in seconds or as 90s, 30m, 2h or 1d")
    return float(match[1]) * {"m": 60, "h": 3600, "d": 86400}.get(match[2], 1)


def steps(value: Any) -> tuple[int, int | None]:
    text = ":".join("" if end is None else str(end) for end in value) if isinstance(value, list | tuple) else str(value)
    if match := re.fullmatch(r"(\d{1,18})|(\d{0,18})[:-](\d{0,18})", text):
        first, last = (match[1], match[1]) if match[1] else (match[2], match[3])
        if not last or int(first or 0) <= int(last):
            return int(first or 0), int(last) if last else None
    raise ValueError("give the first and the last step, as in 1000:5000, 1000: or :5000")


def moment(value: Any, *, is_end: bool = False) -> float:
    """Reads local time, unless the text names a zone. A day alone is its start, or with `is_end` its end."""
    text = str(value)
    try:
        if text.endswith(tuple("smhd")):
            return time.time() - seconds(text)
        return (datetime.datetime.fromisoformat(text) + datetime.timedelta(is_end and len(text) <= 10)).timestamp()
    except (ValueError, OverflowError):
        raise ValueError("give a date or a time, as in 2026-01-31 or 2026-01-31T14:00, or an age such as 7d") from None


def tokens(value: Any) -> int:
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?(?:e\+?\d)?)([kmb]?)", re.sub("[_,]", "", str(value).lower()))
    if not match or not 1 <= (count := float(match[1]) * {"k": 1e3, "m": 1e6, "b": 1e9}.get(match[2], 1)) < 1e12:
        raise ValueError("give the tokens in one step, as in 4194304 or 4M")
    return round(count)
