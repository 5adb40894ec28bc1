"""Shows a cluster's autoscaler that there is work for more workers."""

from typing import Any


def _do_nothing() -> None:
    """A placeholder ends as soon as it has a node, which leaves the room to a worker."""


class Placeholders:
    """These are pending Ray tasks that each ask for what one worker takes.

    They end with our Ray job, however it ends. `request_resources` would outlive it, and replace others' requests.
    """

    def __init__(self) -> None:
        self._pending: list[Any] = []
        self._resources: dict[str, int] = {}

    def keep(self, count: int, **resources: int) -> None:
        """Keeps this many pending. The resources are Ray's options, such as `num_gpus`."""
        import ray

        # Once one has run there is room, and the rest would take it in turn while a worker waits for it.
        has_room = bool(self._pending and ray.wait(self._pending, timeout=0)[0])
        if has_room or resources != self._resources:
            self.withdraw()
        self._resources = resources
        while len(self._pending) > count:
            ray.cancel(self._pending.pop())
        if not has_room and len(self._pending) < count:
            task = ray.remote(_do_nothing).options(max_retries=0, **resources)
            self._pending += [task.remote() for _ in range(count - len(self._pending))]

    def withdraw(self) -> None:
        import ray

        while self._pending:
            ray.cancel(self._pending.pop())
