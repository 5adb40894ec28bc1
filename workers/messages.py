"""Defines what the driver, the pool and the workers say to each other: commands go out, and events come back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from evalsweep.tasks.errors import InputError
from evalsweep.workers.batches import Answers, Asked, Rows, size
from evalsweep.workers.checkpoint.files import Digest, File
from evalsweep.workers.engines.base import Settings, Shortcut
from evalsweep.workers.errors import Shortage
from evalsweep.workers.placement import Node


@dataclass(frozen=True, slots=True)
class Connect:
    """Start Ray, or join the cluster at `address`."""

    address: str | None
    patience: float
    """A cluster that has only its head is waited for this many seconds."""


@dataclass(frozen=True, slots=True)
class Survey:
    """Ask what the cluster has."""


@dataclass(frozen=True, slots=True)
class Deadlines:
    """Both are in seconds."""

    load: float
    stall: float


@dataclass(frozen=True, slots=True)
class Arrange:
    """Settle how many workers there are, and what each takes."""

    workers: int | None
    gpus_each: int
    deadlines: Deadlines


@dataclass(frozen=True, slots=True)
class Demand:
    """Say how many more workers there is work for, so that a cluster's autoscaler can add nodes."""

    workers: int


@dataclass(frozen=True, slots=True)
class Warm:
    """Start the worker and import its engine's libraries, ahead of a `Load`."""

    worker: int
    engine: str


@dataclass(frozen=True, slots=True)
class Hash:
    worker: int
    job: int
    files: Mapping[str, File]
    weights: tuple[File, ...]
    """These weight files are checked against `needed`, since the driver has not checked them."""
    needed: Mapping[str, int] | None
    prefix: str


@dataclass(frozen=True, slots=True)
class Load:
    worker: int
    serial: int
    """It comes back on every event about this engine, so that a late one is not taken for the next checkpoint's."""
    engine: str
    settings: Settings
    files: Mapping[str, File]
    digests: Mapping[str, Digest]
    swap: bool
    """If it is set, an engine that the worker still has need only take the new weights."""
    keep: bool = False
    """If it is set, an engine that the worker still has was loaded ahead for this very command."""


@dataclass(frozen=True, slots=True)
class Add:
    """Take these requests. With none, it tells the pool that the driver has seen the worker's last output."""

    worker: int
    rows: Sequence[Rows] = ()
    asked: Sequence[Asked] = ()

    @property
    def requests(self) -> int:
        return sum(size(rows.numbers) for rows in self.rows) + len(self.asked)


@dataclass(frozen=True, slots=True)
class Release:
    """End the idle worker's process, which frees its GPUs. The next command starts another."""

    worker: int


Command = Warm | Hash | Load | Add | Release


@dataclass(frozen=True, slots=True)
class StartHelpers:
    """Start a helper on each other node that has none."""


@dataclass(frozen=True, slots=True)
class Errand:
    node: str
    number: int
    work: bytes
    """The node's helper unpickles this function and calls it."""


@dataclass(frozen=True, slots=True)
class EndHelper:
    node: str


@dataclass(frozen=True, slots=True)
class HelperStarted:
    node: str
    host: str
    cpus: int


@dataclass(frozen=True, slots=True)
class ErrandDone:
    number: int
    answer: bytes | None
    """It is the function's pickled result, or None if the helper has failed."""


@dataclass(frozen=True, slots=True)
class Surveyed:
    can_run_vllm: bool
    nodes: list[Node]


@dataclass(frozen=True, slots=True)
class Arranged:
    workers: int
    nodes: int
    """This many nodes have room for a worker."""


@dataclass(frozen=True, slots=True)
class PoolFailed:
    error: InputError
    refused: bool
    """It is set if the user's settings are at fault."""


@dataclass(frozen=True, slots=True)
class Notice:
    text: str


@dataclass(frozen=True, slots=True)
class Started:
    worker: int
    node: str
    pid: int
    hardware: Mapping[str, Any]
    versions: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Unplaced:
    """Ray has no room for the worker, which drops all that it was sent. `Started` follows when there is room."""

    worker: int


@dataclass(frozen=True, slots=True)
class FileHashed:
    job: int
    name: str
    digest: Digest


@dataclass(frozen=True, slots=True)
class Hashed:
    job: int
    seconds: float
    fault: InputError | None = None
    node: str | None = None


@dataclass(frozen=True, slots=True)
class Loaded:
    worker: int
    serial: int
    seconds: float
    capacity: int
    swapped: bool
    versions: Mapping[str, str]
    fallbacks: Mapping[Shortcut, str]
    kept_seconds: float = 0
    """An engine that was loaded ahead has stood ready for this long."""


@dataclass(frozen=True, slots=True)
class Output:
    worker: int
    serial: int
    answers: list[Answers]
    failures: dict[int, str]
    """It has the reason for each request that has no usable response, by its number."""
    tokens: int
    """The engine has computed this many since its last output."""
    unshared: int
    """The finished requests would have taken this many tokens one by one."""
    seconds: float

    @property
    def answered(self) -> list[range]:
        return [numbers for batch in self.answers for numbers in batch.numbers]


@dataclass(frozen=True, slots=True)
class Lost:
    """The worker's engine is gone, with all that it had been sent. The next `Load` starts a new one."""

    worker: int
    serial: int
    reason: str
    during: Literal["load", "swap", "work"] = "work"
    cause: Literal["refused", "memory", "hang", "crash", "node", "bystander"] = "crash"
    """`refused` is the fault of the checkpoint or its settings. `node` and `bystander` are known not to be."""
    node: str | None = None
    shortage: Shortage = "work"
    """It says what lacked memory, if that is the cause."""
    remedy: str = ""


Event = (
    Surveyed
    | Arranged
    | PoolFailed
    | Notice
    | Started
    | Unplaced
    | FileHashed
    | Hashed
    | Loaded
    | Output
    | Lost
    | HelperStarted
    | ErrandDone
)
