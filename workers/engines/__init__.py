"""An engine loads one checkpoint and answers requests about it. `base.py` has the interface and a whole toy engine.

`--engine NAME` finds one through the entry-point group `evalsweep.engines`, so any installed package can add its own:

    [project.entry-points."evalsweep.engines"]
    toy = "my_package.toy:Toy"

Install the package again after adding that line, on every node. Ours are `hf.py`, `vllm.py` and `sharktank.py`, which
compute on token ids through `tokens.py`, and `server.py` and `llamacpp.py`, which speak HTTP through `remote.py`.
"""

import functools
from importlib.metadata import entry_points

from evalsweep.tasks.errors import InputError, summarise
from evalsweep.workers.engines.base import Engine


@functools.cache
def engine_class(name: str) -> type[Engine]:
    registered = entry_points(group="evalsweep.engines")
    if name not in registered.names:
        raise InputError(
            f"unknown engine '{name}'.", f"Use --engine with one of: auto, {', '.join(sorted(registered.names))}."
        )
    entry = registered[name]
    remedy = "Mend that module or its line under `evalsweep.engines`, and install its package again."
    try:
        engine = entry.load()
    except Exception as error:
        cause = f"the engine '{name}' ({entry.value}) cannot be imported: {summarise(error)}."
        raise InputError(cause, remedy) from error
    if not (isinstance(engine, type) and issubclass(engine, Engine)):
        raise InputError(f"the engine '{name}' ({entry.value}) is not a subclass of Engine.", remedy)
    return engine
