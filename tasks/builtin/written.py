"""Marks a written answer against those in a user's file. They are compared as text, so 1.50 is not 1.5."""

import re
import unicodedata
from typing import Any


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".")


def extract(responses: list[list[str]], docs: list[dict[str, Any]]) -> list[str]:
    """Takes as many of each response's first lines as the right answer has."""
    lines = [max(answer.count("\n") for answer in doc["accepted"]) + 1 for doc in docs]
    pairs = zip(responses, lines, strict=True)
    return [_plain("\n".join(texts[0].strip().split("\n")[:most])) for texts, most in pairs]


def mark(doc: dict[str, Any], answers: list[str]) -> dict[str, float]:
    accepted = [_plain(answer) or answer for answer in doc["accepted"]]
    # 7 is not in 17, in -7, in 7.5, in .7 or in 7/8.
    patterns = [rf"(?<![\w.-])(?<!\d[,/]){re.escape(answer)}(?!\w|[.,/]\d)" for answer in accepted]
    contains = any(re.search(pattern, answers[0]) for pattern in patterns)
    return {"exact_match": float(answers[0] in accepted), "contains": float(contains)}
