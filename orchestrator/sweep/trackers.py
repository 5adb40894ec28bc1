"""Names an experiment tracker, and where it keeps its data."""

from typing import NamedTuple, Self

from evalsweep.tasks.redaction import redact
from evalsweep.workers.storage import addresses

_DEFAULTS = {"tensorboard": "tensorboard", "wandb": "evalsweep", "mlflow": ""}


class Target(NamedTuple):
    tracker: str
    """It is also the name of its module, and of our extra that installs it."""
    place: str

    @classmethod
    def parse(cls, text: str) -> Self:
        tracker, _, place = text.partition(":")
        if tracker not in _DEFAULTS:
            raise ValueError("name a tracker as tensorboard:DIR, wandb:PROJECT or mlflow:URI")
        if addresses.is_address(place) and (tracker == "tensorboard" or place.startswith(("s3:", "gs:"))):
            raise ValueError(f"{tracker} appends to its files, which a bucket does not allow; name a folder on a disk")
        return cls(tracker, place or _DEFAULTS[tracker])

    def __str__(self) -> str:
        return str(redact(f"{self.tracker}:{self.place}".removesuffix(":")))
