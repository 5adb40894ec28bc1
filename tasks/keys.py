"""Defines the hash from which every key is made. Stores depend on its exact output."""

import hashlib
import json


def canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def digest(value: object) -> str:
    """Returns 128 bits of the SHA-256 of a JSON value."""
    return hashlib.sha256(canonical(value)).hexdigest()[:32]
