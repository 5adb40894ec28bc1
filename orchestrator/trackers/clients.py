"""The calls that hand scores to TensorBoard, Weights & Biases and MLflow, in a process of their own."""

import os
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from evalsweep.orchestrator.durable import draft_of
from evalsweep.orchestrator.sweep.trackers import Target
from evalsweep.tasks.keys import digest


class Point(NamedTuple):
    name: str
    step: int
    value: float
    time: float


class Tracker(Protocol):
    def log(self, run: str, points: Sequence[Point]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    """It drops a curve's later points when an earlier step follows them, and a sweep begins with the newest checkpoint.

    So each run's file is written anew, in order, and replaces the last.
    """

    def __init__(self, place: str) -> None:
        self._folder = Path(place).expanduser()
        self._known: dict[str, dict[tuple[int, str], Point]] = {}

    def log(self, run: str, points: Sequence[Point]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = self._folder.joinpath(*(part.lstrip(".") or "_" for part in run.split("/")))
        folder.mkdir(parents=True, exist_ok=True)
        old = sorted(folder.glob("events.out.tfevents.*.evalsweep"))
        if run not in self._known:
            self._known[run] = {(own.step, own.name): own for file in old for own in self._read(file)}
        self._known[run] |= {(own.step, own.name): own for own in points}
        new = folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.evalsweep"
        with (draft := draft_of(new)).open("wb") as stream:
            writer = RecordWriter(stream)
            writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
            for _, point in sorted(self._known[run].items()):
                event = Event(wall_time=point.time, step=point.step)
                event.summary.value.add(tag=point.name, simple_value=point.value)
                writer.write(event.SerializeToString())
        draft.replace(new)
        for file in old:
            file.unlink(missing_ok=True)

    def close(self) -> None:
        pass

    def _read(self, file: Path) -> list[Point]:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        events = LegacyEventFileLoader(str(file)).Load()
        return [Point(own.tag, e.step, own.simple_value, e.wall_time) for e in events for own in e.summary.value]


class WeightsAndBiases:
    """Its own step may only grow, so the training step is an axis of its own."""

    def __init__(self, place: str) -> None:
        self._entity, _, self._project = place.rpartition("/")
        self._runs: dict[str, Any] = {}

    def log(self, run: str, points: Sequence[Point]) -> None:
        import wandb

        if run not in self._runs:
            quiet = dict.fromkeys(("disable_git", "disable_code", "x_disable_stats", "x_disable_meta"), True)
            self._runs[run] = wandb.init(
                entity=self._entity or None,
                project=self._project,
                name=run,
                id=digest(["evalsweep", run])[:16],
                resume="allow",
                job_type="eval",
                reinit="create_new",
                settings=wandb.Settings(console="off", x_save_requirements=False, **quiet),
            )
            self._runs[run].define_metric("*", step_metric="step")
        steps: dict[int, dict[str, float]] = defaultdict(dict)
        for point in points:
            steps[point.step][point.name] = point.value
        for step, values in sorted(steps.items()):
            self._runs[run].log({"step": step, **values})

    def close(self) -> None:
        for run in self._runs.values():
            run.finish()


class MLflow:
    def __init__(self, place: str) -> None:
        from mlflow import MlflowClient

        self._client = MlflowClient(place or None)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "evalsweep"
        found = self._client.get_experiment_by_name(name)
        self._experiment = found.experiment_id if found else self._client.create_experiment(name)
        self._runs: dict[str, str] = {}

    def log(self, run: str, points: Sequence[Point]) -> None:
        from mlflow.entities import Metric

        if run not in self._runs:
            key = digest(run)
            found = self._client.search_runs([self._experiment], f"tags.evalsweep = '{key}'")
            own = found[0] if found else self._client.create_run(self._experiment, None, {"evalsweep": key}, run)
            self._runs[run] = own.info.run_id
        metrics = [Metric(own.name, own.value, round(own.time * 1000), own.step) for own in points]
        for start in range(0, len(metrics), 1000):  # The most that it takes at once.
            self._client.log_batch(self._runs[run], metrics[start : start + 1000])

    def close(self) -> None:
        for run in self._runs.values():
            self._client.set_terminated(run)


_KINDS: dict[str, Callable[[str], Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "mlflow": MLflow}
_open: dict[Target, Tracker] = {}


@dataclass(frozen=True, slots=True)
class Log:
    target: Target
    runs: dict[str, list[Point]]
    is_last: bool

    def run(self) -> None:
        if self.runs and self.target not in _open:
            _open[self.target] = _KINDS[self.target.tracker](self.target.place)
        for run, points in self.runs.items():
            _open[self.target].log(run, points)
        if self.is_last and self.target in _open:
            _open.pop(self.target).close()
