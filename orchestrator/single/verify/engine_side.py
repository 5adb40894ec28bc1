"""Holds the functions that `verify` runs in the engine's process."""

import os
import resource
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Failure, Request, Response
from evalsweep.workers import devices
from evalsweep.workers.decoding import Text
from evalsweep.workers.engines import engine_class
from evalsweep.workers.engines.base import Engine, Settings, Shortcut


@dataclass(slots=True)
class Measurement:
    responses: list[Response] = field(default_factory=list)
    """They are in the order of the requests."""
    written: list[int] = field(default_factory=list)
    """These are the generated tokens, which tell something only if there was a single request."""
    computed: int = 0
    unshared: int = 0
    seconds: float = 0


class _Recorder:
    """Receives the engine's output, and counts its tokens."""

    def __init__(self) -> None:
        self.outcomes: dict[str, Response | Failure] = {}
        self.measured = Measurement()

    def finish(self, outcome: Response | Failure) -> None:
        self.outcomes[outcome.key] = outcome

    def count(self, tokens: int) -> None:
        self.measured.computed += tokens

    def count_unshared(self, tokens: int) -> None:
        self.measured.unshared += tokens

    def grow(self, answer: Text, tokens: Sequence[int]) -> None:
        self.measured.written += tokens

    def notice(self, text: str) -> None:
        print(text)  # It goes to the log. The checks tell of the same.


_recorder = _Recorder()
_engines: list[Engine] = []


def take_gpus(count: int) -> tuple[int, InputError | None]:
    """Keeps as many GPUs as a worker would get. Returns how many torch can use, and the fault if that is none."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible is not None else map(str, range(len(devices.gpu_names())))
    if kept := list(names)[:count]:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(kept)
    import torch

    fault = devices.unusable_gpu() if count else None
    usable = min(count, torch.cuda.device_count()) if torch.cuda.is_available() else 0
    return usable, fault


def start(name: str, folder: Path, settings: Settings) -> tuple[float, Mapping[Shortcut, str]]:
    """Returns the seconds that it took, and the engine's fallbacks."""
    started = time.perf_counter()
    _engines.append(engine_class(name)(folder, settings, _recorder))
    return time.perf_counter() - started, _engines[0].fallbacks


def measure(requests: Sequence[Request]) -> Measurement:
    _recorder.outcomes.clear()
    measured = _recorder.measured = Measurement()
    by_key = {request.key(): request for request in requests}
    started = time.perf_counter()
    _engines[0].add(by_key)
    while len(_recorder.outcomes) < len(by_key):
        _engines[0].step()
    measured.seconds = time.perf_counter() - started
    for outcome in (_recorder.outcomes[key] for key in by_key):
        if isinstance(outcome, Failure):
            raise InputError(f"a request failed: {outcome.reason}.", "Check the weights, or try another dtype.")
        measured.responses.append(outcome)
    return measured


def measure_without_sharing(requests: Sequence[Request]) -> Measurement:
    _engines[0].stop_sharing()
    return measure(requests)


def swap(folder: Path) -> float:
    started = time.perf_counter()
    _engines[0].swap(folder)
    return time.perf_counter() - started


def peak_memory() -> tuple[list[int], int]:
    """Returns the bytes taken on each GPU, and by the process."""
    return _engines[0].peak_gpu_bytes(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
