"""What an engine is."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Failure, Request, Response
from evalsweep.workers.decoding import Text
from evalsweep.workers.engines.servers.served import Served

ADAPTER = "adapter"

Kind = Literal["folder", "gguf", "irpa", "label"]
"""What a checkpoint is. A label stands for weights that only a server has."""

Shortcut = Literal["prefix_sharing", "weight_swap", "chunked_prefill", "gpu"]
"""What a run can fall back from. The names are those of `fallbacks` in `run --json`."""


@dataclass(frozen=True, slots=True)
class Settings:
    """How to run a checkpoint, as resolved by the driver."""

    dtype: str
    window: int
    add_bos_token: bool | None
    trust_remote_code: bool
    end_tokens: tuple[int, ...]
    vocabulary: int
    arguments: Mapping[str, Any]
    """The engine's own `--engine-arg` settings."""
    adapter_rank: int | None = None
    """The rank to leave room for, if the checkpoint's folder has a LoRA adapter in `ADAPTER`."""
    adapter_layers: tuple[str, ...] = ()
    """The last parts of the names of the layers that adapters may change."""
    shrink: int = 0
    """How many times to halve the batch, after running out of memory."""
    headroom: int = 0
    """How many steps more of a GPU's memory to leave free, after running out of it. Below 0, how many steps less."""
    worker: int = 0
    has_tokenizer: bool = True
    """Whether the checkpoint's folder has one. Otherwise it is the server's."""
    served: Served | None = None
    timing: bool = False
    """For measuring speed: answers go on to the end of their budgets, and prompts may be cached."""


class Sink(Protocol):
    """Where an engine reports. It must do so as each request finishes, since only what is reported is saved."""

    def finish(self, outcome: Response | Failure) -> None: ...

    def count(self, tokens: int) -> None:
        """Tokens that were computed. Any call, even with 0, shows that the engine has not hung."""

    def count_unshared(self, tokens: int) -> None:
        """Tokens that a finished request would have taken alone."""

    def grow(self, answer: Text, tokens: Sequence[int]) -> None:
        """An answer has grown, by these tokens if they are known. Any thread may call it."""

    def notice(self, text: str) -> None: ...


class Engine(ABC):
    """One loaded checkpoint. The driver imports an engine's module too, so heavy imports belong in its methods."""

    revision: ClassVar[int] = 1
    """Part of the engine key. Raise it when a fix changes the engine's outputs."""
    neutral: ClassVar[frozenset[str]] = frozenset()
    """Arguments that do not change the numbers, and so stay out of the engine key."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """The values that other arguments have when they are not given."""
    needs_fresh_process: ClassVar[bool] = False
    """Whether only the end of its process frees what the engine holds."""
    swaps: ClassVar[bool] = False
    """Whether it has `swap`."""
    loads: ClassVar[tuple[Kind, ...]] = ("folder",)

    capacity: int = 65_536
    """How many tokens of requests to keep it supplied with."""
    versions: Mapping[str, str] = {}
    """Of what it runs on, beyond the Python packages that every run records."""
    fallbacks: Mapping[Shortcut, str] = {}
    """The shortcuts that apply but are off, each with the reason."""

    @classmethod  # noqa: B027
    def check(cls, arguments: Mapping[str, Any]) -> None:
        """Raise `InputError` for arguments that are known to be wrong before anything is loaded."""

    @classmethod  # noqa: B027
    def warm(cls) -> None:
        """Import what loading will need, while the driver is still preparing tasks."""

    @classmethod
    def gpus(cls, arguments: Mapping[str, Any]) -> int:
        """How many GPUs one worker takes, where there are any."""
        return 1

    @classmethod
    def workers(cls, arguments: Mapping[str, Any]) -> int | None:
        """How many there should be, if that is not a matter of devices."""
        return None

    @abstractmethod
    def __init__(self, folder: Path, settings: Settings, sink: Sink) -> None:
        """Load the checkpoint in `folder`."""

    @abstractmethod
    def add(self, requests: Mapping[str, Request]) -> None:
        """Accept requests, by key, also while earlier ones are running."""

    @abstractmethod
    def step(self) -> None:
        """Do a little of the work. Called for as long as a request is unfinished."""

    def swap(self, folder: Path) -> None:
        """Take the weights of a checkpoint that differs in nothing else, or raise. Called only while idle.

        Of a checkpoint with an adapter, only the adapter differs.
        """
        raise NotImplementedError

    def stop_sharing(self) -> None:  # noqa: B027
        """Take the plain path from here on, so that `verify` can time it. Called only while idle."""

    def peak_gpu_bytes(self) -> list[int]:
        """Returns the most memory that it has taken on each of its GPUs."""
        return []

    def close(self) -> None:  # noqa: B027
        """Free what the engine holds."""


def check_arguments(engine: str, given: Mapping[str, Any], known: Sequence[str], *, counts: Collection[str]) -> None:
    if unknown := sorted(given.keys() - set(known)):
        names = ", ".join(("dtype", "max_model_len", "add_bos_token", *known))
        raise InputError(f"the {engine} engine has no argument {unknown[0]}.", f"It takes {names}.")
    for name in given.keys() & set(counts):
        if type(given[name]) is not int or given[name] < 1:
            raise InputError(f"{name} must be a whole number above 0, not {given[name]!r}.")
