"""Defines an engine, the settings that it is given, and the sink that it reports to.

A worker makes one engine for a checkpoint, hands it requests through `add`, and calls `step` until the engine has
passed each request's outcome to `sink.finish`. All those calls come from one thread. This is a whole engine:

    from collections import deque

    from evalsweep.tasks.requests import Response
    from evalsweep.workers.engines.base import Engine

    class Toy(Engine):
        def __init__(self, folder, settings, sink):
            self.sink = sink
            self.waiting = deque()

        def add(self, requests):
            self.waiting.extend(requests.items())

        def step(self):
            key, request = self.waiting.popleft()
            if request.kind == "generate_until":
                response = Response(key, text="42", finish_reason="stop", tokens=1)
            else:  # `loglikelihood` scores the continuation, and `loglikelihood_rolling` the whole prompt.
                response = Response(key, logprob=-1.0, is_greedy=False, tokens=1)
            self.sink.count(1)
            self.sink.finish(response)

Register it as this package's docstring shows, then try `evalsweep run -c FOLDER -t TASK --limit 5 --engine toy`. The
driver checks FOLDER and prepares the task with its tokenizer, so it must be a real checkpoint, even for a toy.

Such an engine applies `request.sampling` and `request.window` itself. One that computes on token ids should extend
`tokens.TokenEngine`, which does the tokenising, windows, seeds and stop strings as our other engines have them.
"""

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
"""Says what a checkpoint is. GGUF is llama.cpp's file and IRPA sharktank's. A label names a server's weights."""

Shortcut = Literal["prefix_sharing", "weight_swap", "chunked_prefill", "gpu"]
"""Names what a run can fall back from, as `fallbacks` in `run --json` does."""


@dataclass(frozen=True, slots=True)
class Settings:
    """Says how to run a checkpoint. The driver has resolved every default."""

    dtype: str
    """It is one of torch's names, such as `bfloat16`. Engines over HTTP may get `auto`."""
    window: int
    """No prompt with its answer has more tokens than this."""
    add_bos_token: bool | None
    """None leaves it to the tokenizer."""
    trust_remote_code: bool
    end_tokens: tuple[int, ...]
    vocabulary: int
    arguments: Mapping[str, Any]
    """These are the `--engine-arg` settings, apart from those that the fields above stand for."""
    adapter_rank: int | None = None
    """If the checkpoint's folder has a LoRA adapter in `ADAPTER`, the engine leaves room for this rank."""
    adapter_layers: tuple[str, ...] = ()
    """Adapters may change the layers whose names end in these."""
    shrink: int = 0
    """The engine halves its batch this many times, because it ran out of memory before."""
    headroom: int = 0
    """The engine lowers its share of a GPU by 5% this many times, because it ran out before. Below 0 it raises it."""
    worker: int = 0
    """With several servers, the worker's number picks one."""
    has_tokenizer: bool = True
    """If the checkpoint's folder has none, the server's is used."""
    served: Served | None = None
    """For an engine over HTTP, this is what the driver found out about the server."""
    timing: bool = False
    """To measure speed, answers go on to the end of their budgets, and prompts may be cached."""


class Sink(Protocol):
    """Takes an engine's reports. Only `finish` and `count` are required of an engine."""

    def finish(self, outcome: Response | Failure) -> None:
        """Takes a request's outcome, exactly once and as soon as it is known, since only what is reported is saved.

        A `Failure` leaves the request's task without a score, and the next run asks again.
        """

    def count(self, tokens: int) -> None:
        """Counts computed tokens. Any call, even with 0, shows that the engine has not hung."""

    def count_unshared(self, tokens: int) -> None:
        """Counts the tokens that a finished request would have taken alone, which shows what sharing saved."""

    def grow(self, answer: Text, tokens: Sequence[int]) -> None:
        """Notes that an answer has grown, by these tokens if they are known. Any thread may call it."""

    def notice(self, text: str) -> None:
        """Shows the user a sentence."""


class Engine(ABC):
    """Answers requests with one loaded checkpoint. A subclass must write `__init__`, `add` and `step`.

    The driver imports an engine's module too, so heavy imports belong in its methods. Raise `InputError` for what the
    user can put right. After any other exception, a new engine is started and given the unfinished requests.
    """

    revision: ClassVar[int] = 1
    """It is part of the engine key, under which answers are stored. Raise it when a fix changes the outputs."""
    neutral: ClassVar[frozenset[str]] = frozenset()
    """These arguments do not change the numbers, and so stay out of the engine key. All others enter it."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """An argument that is given with its value here has the same key as one that is left out."""
    needs_fresh_process: ClassVar[bool] = False
    """Set it if only the end of its process frees what the engine holds."""
    swaps: ClassVar[bool] = False
    """Set it if the engine has `swap`."""
    loads: ClassVar[tuple[Kind, ...]] = ("folder",)
    """Other kinds of checkpoint are refused before the engine starts."""

    capacity: int = 65_536
    """The scheduler keeps the engine supplied with this many tokens of requests."""
    versions: Mapping[str, str] = {}
    """The run records these, beside the versions of the usual Python packages."""
    fallbacks: Mapping[Shortcut, str] = {}
    """It gives the reason for each shortcut that applies but is off."""

    @classmethod  # noqa: B027
    def check(cls, arguments: Mapping[str, Any]) -> None:
        """Raises `InputError` for arguments that are known to be wrong before anything is loaded."""

    @classmethod  # noqa: B027
    def warm(cls) -> None:
        """Imports what loading will need, while the driver is still preparing tasks."""

    @classmethod
    def gpus(cls, arguments: Mapping[str, Any]) -> int:
        """Returns how many GPUs one worker takes, where there are any."""
        return 1

    @classmethod
    def workers(cls, arguments: Mapping[str, Any]) -> int | None:
        """Returns how many workers there should be, or None if the cluster's devices decide that."""
        return None

    @abstractmethod
    def __init__(self, folder: Path, settings: Settings, sink: Sink) -> None:
        """Loads the checkpoint. `folder` holds links to its weight files, config and tokenizer, and nothing else."""

    @abstractmethod
    def add(self, requests: Mapping[str, Request]) -> None:
        """Queues requests, also while earlier ones are running. Each outcome must carry its request's key."""

    @abstractmethod
    def step(self) -> None:
        """Does a little of the work, and reports to the sink. It is called only while a request is unfinished."""

    def swap(self, folder: Path) -> None:
        """Takes the weights of a checkpoint that differs in nothing else, or raises. It is called only while idle.

        Of a checkpoint with an adapter, only the adapter differs.
        """
        raise NotImplementedError

    def stop_sharing(self) -> None:  # noqa: B027
        """Takes the plain path from here on, so that `verify` can time it. It is called only while idle."""

    def peak_gpu_bytes(self) -> list[int]:
        """Returns the most memory that it has taken on each of its GPUs."""
        return []

    def close(self) -> None:  # noqa: B027
        """Frees what the engine holds."""


def check_arguments(
    engine: str, arguments: Mapping[str, Any], allowed: Sequence[str], *, counts: Collection[str]
) -> None:
    """Refuses an argument that is not allowed, and one of `counts` that is no whole number above 0."""
    if unknown := sorted(arguments.keys() - set(allowed)):
        names = ", ".join(("dtype", "max_model_len", "add_bos_token", *allowed))
        raise InputError(f"the {engine} engine has no argument {unknown[0]}.", f"It takes {names}.")
    for name in arguments.keys() & set(counts):
        if type(arguments[name]) is not int or arguments[name] < 1:
            raise InputError(f"{name} must be a whole number above 0, not {arguments[name]!r}.")
