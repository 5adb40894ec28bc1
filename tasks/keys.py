"""Defines the hash from which every key is made. Stores depend on its exact output."""

import hashlib
import json
from collections.abc import Iterable


def canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def digest(value: object) -> str:
    """Returns 128 bits of the SHA-256 of a JSON value."""
    return hashlib.sha256(canonical(value)).hexdigest()[:32]


def group_variant(definition: str, variants: Iterable[str]) -> str:
    """Returns a group's variant, from the hash of its definition and its tasks' variants."""
    return digest([definition, sorted(variants)])
