"""Asks a sweep's servers what they are, and settles under which keys their answers are kept."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from evalsweep.orchestrator.checkpoints.discovery import Checkpoint
from evalsweep.orchestrator.store import results
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.tasks.errors import InputError
from evalsweep.workers.engines.server import addresses
from evalsweep.workers.engines.servers.served import TOLERANCE, Address, Served, Trace


class Ambiguous(InputError):
    """The sweep gives one served model two names. Neither may take its answers."""


@dataclass(frozen=True, slots=True)
class Serving:
    address: Address
    served: Served
    identity: Mapping[str, Any]
    """The engine key takes this from the server."""

    def tokenizer(self, add_bos_token: bool | None) -> Any:
        from evalsweep.workers.engines.servers.client import Client
        from evalsweep.workers.engines.servers.probing import dialect
        from evalsweep.workers.engines.servers.tokenizer import ServerTokenizer

        return ServerTokenizer(dialect(Client(self.address), self.served), add_bos_token)


class Servers:
    def __init__(self, database: Database, notice: Callable[[str], None]) -> None:
        self._database = database
        self._notice = notice
        self._taken: dict[tuple[str, str], Checkpoint] = {}
        self._probe = functools.cache(_probe)

    def find(self, checkpoint: Checkpoint, arguments: Mapping[str, Any]) -> Serving:
        replicas = addresses(arguments)
        tolerance = arguments.get("tolerance", TOLERANCE)
        model = None if arguments.get("model") is None else str(arguments["model"])
        served = self._probe(tuple(replicas), model, checkpoint.path, tolerance)
        for address in replicas:
            if (other := self._taken.setdefault((address.url, served.model), checkpoint)).path != checkpoint.path:
                raise Ambiguous(
                    f"the model {served.model} at {address} cannot be both {other.label} and {checkpoint.label}.",
                    "Name the one that it serves, or give each its own url or model in a sweep file.",
                )
        identity: dict[str, Any] = {"by_label": True} if checkpoint.kind == "label" else {}
        if "label" not in arguments:
            identity |= {"label": checkpoint.model, "server": served.kind, "reports": dict(served.reported)}
            identity["trace"] = dataclasses.asdict(self._stable_trace(checkpoint, served, identity, tolerance))
        return Serving(replicas[0], served, identity)

    def _stable_trace(self, checkpoint: Checkpoint, served: Served, rest: Mapping[str, Any], tolerance: float) -> Trace:
        """A trace varies in its last digits, so the key takes the first that was seen of those like it."""
        assert served.trace
        if not served.trace.is_steady:
            fault = "gives no greedy answers" if served.always_samples else "varies its greedy answers"
            self._notice(
                f"the server of {checkpoint.label} {fault}, so only its names tell it from another.\n"
                "Name each set-up with --engine-arg label=NAME."
            )
        memory = Memory(self._database)
        key = ["server traces", rest]
        engines = results.engine_settings(self._database)
        stored = [settings["trace"] for settings in engines if settings.items() >= rest.items()]
        # An interrupted run has responses, but perhaps no result.
        remembered = memory.recall(key) or []
        earlier = [Trace(**fields) for fields in (*stored, *remembered)]
        if alike := [trace for trace in earlier if trace.matches(served.trace, tolerance)]:
            return min(alike, key=served.trace.distance)
        memory.remember(key, [*remembered, dataclasses.asdict(served.trace)])
        if earlier:
            gap = min(map(served.trace.distance, earlier))
            remedy = f"If it is the same set-up, add --engine-arg tolerance={1.5 * gap:.2g}. " if gap < 1 else ""
            self._notice(
                f"the server of {checkpoint.label} answers differently from an earlier one, so they share no answers.\n"
                f"{remedy}To name each yourself, use --engine-arg label=NAME."
            )
        return served.trace


def _probe(replicas: tuple[Address, ...], model: str | None, label: str, tolerance: float) -> Served:
    from evalsweep.workers.engines.servers import probing
    from evalsweep.workers.engines.servers.client import Away, Client

    served = None
    for address in replicas:
        with contextlib.closing(Client(address)) as client:
            try:
                client.knock()
                if served:
                    probing.check_same(client, served, tolerance)
                served = served or probing.probe(client, model, label)
            except Away as away:
                raise InputError(f"{away}.", "Check the url, and that the server is running.") from None
    assert served
    return served
