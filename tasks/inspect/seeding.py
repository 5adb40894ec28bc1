"""Makes a task's random choices the same in every run, since a prompt that differs is a request that is not stored.

Inspect's tasks shuffle samples and choices without a seed, and its graders put a random word in each prompt.
"""

import functools
import random
import secrets
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np


def make_repeatable(running_sample: Callable[[], Hashable]) -> None:
    """Gives each sample generators of its own, as samples interleave by chance. It cannot be undone, so fork first."""
    random.seed(0)
    np.random.seed(0)

    @functools.cache
    def generator(purpose: str, sample: Hashable) -> random.Random:
        return random.Random(f"{purpose} {sample}")

    def of_sample(name: str) -> Callable[..., Any]:
        return lambda *given, **named: getattr(generator("module", running_sample()), name)(*given, **named)

    for name in random.__all__:
        if isinstance(getattr(getattr(random, name), "__self__", None), random.Random):
            setattr(random, name, of_sample(name))
    seed = random.Random.seed

    def seed_if_none(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed(self, generator("seeds", running_sample()).getrandbits(64) if a is None else a, version)

    random.Random.seed = seed_if_none  # type: ignore[method-assign]
    secrets.token_hex = lambda nbytes=32: generator("words", running_sample()).randbytes(nbytes or 32).hex()
