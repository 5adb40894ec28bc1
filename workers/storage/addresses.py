"""Tells the address of an object, such as `s3://bucket/run`, from a path on disk."""

import os
import re

from evalsweep.tasks.errors import InputError

EXTRAS = {"s3": "s3", "gs": "gcs"}
"""It gives the extra of ours that each scheme needs."""

# `Path("s3://bucket")` is `s3:/bucket`, so the schemes that people use are also known with one slash.
_ADDRESS = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+]+(?=://)|s3[an]?|gc?s|az|abfss?|hdfs|hf|https?|oss|r2):(?:/+(?P<rest>.*))?",
    re.IGNORECASE | re.DOTALL,
)


def is_address(path: str | os.PathLike[str]) -> bool:
    return bool(_ADDRESS.fullmatch(os.fspath(path)))


def parse(path: str | os.PathLike[str]) -> str | None:
    """Returns the address as `scheme://bucket/key`, or None for a path. Raises `InputError` for one that is faulty."""
    if not (match := _ADDRESS.fullmatch(os.fspath(path))):
        return None
    scheme = {"s3a": "s3", "s3n": "s3", "gcs": "gs"}.get(match["scheme"].lower(), match["scheme"].lower())
    rest = match["rest"] or ""
    if scheme not in EXTRAS:
        raise InputError(f"{scheme}:// addresses are not supported.", "Use s3:// or gs://, or a path on disk.")
    if _has_credentials(rest):
        raise InputError(f"an address holds credentials, as {shown(path)} does.", "Set them in the environment.")
    parts = [part for part in rest.split("/") if part not in ("", ".")]
    if not parts or not re.fullmatch(r"\w[\w.-]*", parts[0], re.ASCII):
        raise InputError(f"{shown(path)} names no bucket.", f"Write {scheme}://BUCKET/PATH, with no pattern in BUCKET.")
    return f"{scheme}://{'/'.join(parts)}"


def split(address: str) -> tuple[str, str]:
    """Returns `scheme://bucket`, and the key within it."""
    scheme, _, rest = address.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{scheme}://{bucket}", key


def shown(path: str | os.PathLike[str]) -> str:
    """Returns a path or an address as its user would write it, without any credentials."""
    if not (match := _ADDRESS.fullmatch(os.fspath(path))):
        return os.fspath(path)
    rest = match["rest"] or ""
    return f"{match['scheme']}://{'...@' + rest.rpartition('@')[2] if _has_credentials(rest) else rest}"


def refuse(path: str | os.PathLike[str], what: str, remedy: str) -> None:
    """Raises `InputError` if something that must be on a disk is given as an address."""
    if is_address(path):
        raise InputError(f"{what} must be on a disk, and {shown(path)} is not.", remedy)


def _has_credentials(rest: str) -> bool:
    return "@" in rest and bool(re.match(r"[^/]*[:@]", rest))
