"""Checks that checkpoints' tensors fill their models, without reading an unchanged file's header a second time."""

import contextlib
from collections.abc import Sequence
from typing import Any

from evalsweep.orchestrator.checkpoints.headers import identity
from evalsweep.orchestrator.plan.probe import Facts
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.tasks.keys import digest
from evalsweep.workers.checkpoint import heads
from evalsweep.workers.checkpoint.files import File
from evalsweep.workers.checkpoint.weights import check_filled, tensor_sizes, wrapper_of


def is_read(weights: File) -> bool:
    """Tells whether the driver checks this file. One on the hub, or a pickle in a bucket, is checked once fetched."""
    return not weights.repo or (weights.object is not None and weights.path.endswith(".safetensors"))


class SavedTensors:
    """A list of tensors is known by its digest. The checkpoints of a training run all have the same one."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._sizes: dict[str, dict[str, int] | None] = {}
        self._wrappers: dict[tuple[str, int], tuple[str, Facts]] = {}

    def read(self, weights: Sequence[File], *, is_hashed: bool) -> str | None:
        """Returns the digest of these files' tensors. `is_hashed` says that they are known not to have changed."""
        if not weights:
            return None
        key: list[Any] = []
        with contextlib.suppress(OSError):  # Reading the file explains what is wrong with it.
            key = ["tensors of", list(map(identity, weights))]
        if (is_hashed or all(file.repo for file in weights)) and (known := self._memory.recall(key)):
            if known not in self._sizes:
                self._sizes[known] = self._memory.recall(["tensors", known])
            return str(known)
        with heads.readable(weights) as paths:
            sizes = tensor_sizes(paths)
        if (found := digest(sizes)) not in self._sizes:
            self._sizes[found] = sizes
            self._memory.remember(["tensors", found], sizes)
        if key:
            self._memory.remember(key, found)
        return found

    def check(self, tensors: str | None, facts: Facts) -> str:
        """Raises `InputError` if the tensors do not fill the model. Returns their wrapper's prefix, if any."""
        if tensors is None:
            return ""
        if (tensors, id(facts)) not in self._wrappers:
            sizes = self._sizes[tensors]
            check_filled(sizes, facts.tensors, facts.prefix)
            # The facts are kept, so that no others can get their id.
            self._wrappers[tensors, id(facts)] = wrapper_of(sizes, facts.tensors, facts.prefix), facts
        return self._wrappers[tensors, id(facts)][0]
