"""Engines, found through the entry-point group `evalsweep.engines`."""

import functools
from importlib.metadata import entry_points

from evalsweep.tasks.errors import InputError
from evalsweep.workers.engines.base import Engine


@functools.cache
def engine_class(name: str) -> type[Engine]:
    known = entry_points(group="evalsweep.engines")
    if name not in known.names:
        raise InputError(
            f"unknown engine '{name}'.", f"Use --engine with one of: auto, {', '.join(sorted(known.names))}."
        )
    found: type[Engine] = known[name].load()
    return found
