"""Says what the store needs of a checkpoint, so that it need not import the package that finds them."""

from typing import Protocol


class NamedCheckpoint(Protocol):
    @property
    def model(self) -> str: ...

    @property
    def name(self) -> str: ...

    @property
    def step(self) -> int | None: ...

    @property
    def path(self) -> str: ...

    @property
    def origin(self) -> str: ...
