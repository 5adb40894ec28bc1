"""Keeps the shards that workers are reading in Ray's object store, from which a node fetches each only once."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from evalsweep.workers import batches
from evalsweep.workers.messages import Add, Command

_MOST_BYTES = 512 << 20


class SharedShards:
    def __init__(self, share: Callable[[Any], Any]) -> None:
        """`share` puts a buffer where workers can get it, and returns the reference to it."""
        self._share = share
        self._lock = threading.Lock()
        self._shared: OrderedDict[str, tuple[Any, int]] = OrderedDict()
        self._bytes = 0

    def named_by(self, commands: Iterable[Command]) -> dict[str, Any]:
        """Returns a reference to each shard that the commands name. Raises `InputError` if one is damaged."""
        named = (rows for command in commands if isinstance(command, Add) for rows in command.rows)
        return {rows.shard: self._reference(rows) for rows in named}

    def _reference(self, rows: batches.Rows) -> Any:
        with self._lock:
            if rows.shard not in self._shared:
                buffer = batches.read_shard(rows.file)
                while self._shared and self._bytes + buffer.size > _MOST_BYTES:
                    _, (_, size) = self._shared.popitem(last=False)
                    self._bytes -= size
                self._shared[rows.shard] = self._share(buffer), buffer.size
                self._bytes += buffer.size
            self._shared.move_to_end(rows.shard)
            return self._shared[rows.shard][0]
