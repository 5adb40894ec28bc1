"""Finds the secrets in settings, at any depth and inside text, so that none reaches a key, the store or a message."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

_MARK = "(secret)"
# Most names that end in "token" are a tokenizer's and change numbers, so only these kinds of token are secret.
_TOKENS = "hf|hub|huggingface|auth|oauth|access|api|session|security|bearer|refresh|private|sas|github|gitlab|tracking"
_KEYS = "api|access|private|account|subscription|auth"
_NAME = (
    rf"(?<![\w-])(?:[\w-]*(?:(?:{_KEYS})[-_]?key|secret|passw(?:or)?d|passphrase|credential)[\w-]*"
    rf"|(?:[\w-]*[-_])?(?:(?:{_TOKENS})[-_]?token|authorization|auth|cookie)|-*(?:x-)?token|-hft)(?![\w-])"
)
_IN_QUERY = r"[?&](?:key|sig|pwd|pass|jwt|code|[\w-]*(?:signature|token))"
_SCHEME = r"(?:(?:bearer|basic) +)?"
_QUOTED = r"\"[^\"]*\"|'[^']*'"
# In each form, the group `name` is what may still be shown.
_FORMS = [
    re.compile(form, re.IGNORECASE | re.MULTILINE)
    for form in (
        rf"(?P<name>(?:^|\s+)(?=-){_NAME}(?:\s+|=))(?:{_QUOTED}|(?!--)\S+)",  # --hf-token X
        rf"(?P<name>[\"']{_NAME}[\"']\s*:\s*)(?:{_QUOTED}|(?!true|false|null|none|[\[{{])[^\s,}}]+)",  # "api_key": "X"
        rf"(?P<name>(?:^|(?<=[\"'])){_NAME}: *)[^\n\"']+",  # Authorization: Bearer X
        rf"(?P<name>[&,]?(?<!/){_NAME}=|{_IN_QUERY}=)(?:{_QUOTED}|{_SCHEME}[^\s,&\"']+)",  # token=X
        r"(?P<name>\bbearer +)[\w.~+/=-]{6,}",
        r"(?P<name>)\b(?-i:hf_[A-Za-z0-9]{30,}|sk-[\w-]{30,})",
    )
]
# Outside HTTP, a user without a password is a mere name, as in abfs://container@account.
_CREDENTIALS = re.compile(r"(?:(?<=http://)|(?<=https://))[^/\s]*@|(?<=://)[^/\s:]*:(?:[^/\s]*|(?!\d+/)[^\s,\"']*)@")
_FREE_TEXT = ("label", "model", "tag", "system", "think_end", "until", "stop")
"""These are the user's words, in which `token=a` is no secret, and must stay apart from `token=b`."""


def is_secret(name: str) -> bool:
    return bool(re.search(f"{_NAME}|^headers?$", name, re.IGNORECASE))


def without_password(text: str) -> str:
    """Takes the credentials out of each URL in the text."""
    return _CREDENTIALS.sub("", text)


def redact(value: Any) -> Any:
    """Returns a copy to show or store, with a mark in place of each secret."""
    return _cleaned(value, marks=True)


def without_secrets(value: Any) -> Any:
    """Returns a copy to make a key from, as if no secret had been given. A value that holds none is unchanged."""
    return _cleaned(value, marks=False)


def _cleaned(value: Any, *, marks: bool) -> Any:
    if isinstance(value, str):
        return _clean_text(value, marks=marks)
    if isinstance(value, Mapping):
        return _clean_mapping(value, marks=marks)
    if isinstance(value, list | tuple):
        items = _clean_items(value, marks=marks)
        return items if isinstance(value, list) else tuple(items)
    return value


def _clean_mapping(settings: Mapping[Any, Any], *, marks: bool) -> dict[Any, Any]:
    # Headers and variables are also written as {name: Authorization, value: X}.
    names_secret = is_secret(str(settings.get("name", settings.get("key", ""))))
    kept = {}
    for name, value in settings.items():
        # `token: true` only says to use the token that is saved.
        if (is_secret(str(name)) or (names_secret and name == "value")) and not isinstance(value, bool | None):
            if marks:
                kept[name] = _MARK
        elif name in _FREE_TEXT and isinstance(value, str):
            kept[name] = without_password(value)
        elif (cleaned := _cleaned(value, marks=marks)) or not value:
            kept[name] = cleaned
    return kept


def _clean_items(items: Sequence[Any], *, marks: bool) -> list[Any]:
    kept, rest = [], list(items)
    while rest:
        item = rest.pop(0)
        # The secret follows its name in ["--api-key", "X"], and in the pair ["Authorization", "X"].
        is_name = isinstance(item, str) and re.fullmatch(_NAME, item, re.IGNORECASE)
        if is_name and rest and (item.startswith("-") or len(items) == 2):
            rest.pop(0)
            kept += [item, _MARK] if marks else []
        elif (cleaned := _cleaned(item, marks=marks)) or not item:
            kept.append(cleaned)
    return kept


def _clean_text(text: str, *, marks: bool) -> str:
    if text.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            cleaned = _cleaned(parsed := json.loads(text), marks=marks)
            return text if cleaned == parsed else json.dumps(cleaned)
    shown = without_password(text)
    for form in _FORMS:
        shown = form.sub(rf"\g<name>{_MARK}" if marks else "", shown)
    return text if shown == text else shown.strip()
