"""Hands scores to TensorBoard, Weights & Biases and MLflow. This code runs in a child process."""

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
    """Writes each run's file anew, in the order of its steps, and removes the last one.

    TensorBoard drops a curve's later points when an earlier step follows them, and a sweep begins with the newest step.
    """

    def __init__(self, place: str) -> None:
        self._folder = Path(place).expanduser()
        self._points: dict[str, dict[tuple[int, str], Point]] = {}

    def log(self, run: str, points: Sequence[Point]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = self._folder.joinpath(*(part.lstrip(".") or "_" for part in run.split("/")))
        folder.mkdir(parents=True, exist_ok=True)
        old_files = sorted(folder.glob("events.out.tfevents.*.evalsweep"))
        if run not in self._points:
            self._points[run] = {(point.step, point.name): point for file in old_files for point in self._read(file)}
        self._points[run] |= {(point.step, point.name): point for point in points}
        new_file = folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.evalsweep"
        with (draft := draft_of(new_file)).open("wb") as stream:
            writer = RecordWriter(stream)
            writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
            for _, point in sorted(self._points[run].items()):
                event = Event(wall_time=point.time, step=point.step)
                event.summary.value.add(tag=point.name, simple_value=point.value)
                writer.write(event.SerializeToString())
        draft.replace(new_file)
        for file in old_files:
            file.unlink(missing_ok=True)

    def close(self) -> None:
        pass

    def _read(self, file: Path) -> list[Point]:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        events = LegacyEventFileLoader(str(file)).Load()
        return [
            Point(scalar.tag, event.step, scalar.simple_value, event.wall_time)
            for event in events
            for scalar in event.summary.value
        ]


class WeightsAndBiases:
    """Logs the training step as a separate axis, because the step that wandb keeps may only grow."""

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
        experiment = self._client.get_experiment_by_name(name)
        self._experiment = experiment.experiment_id if experiment else self._client.create_experiment(name)
        self._runs: dict[str, str] = {}

    def log(self, run: str, points: Sequence[Point]) -> None:
        from mlflow.entities import Metric

        if run not in self._runs:
            key = digest(run)
            matches = self._client.search_runs([self._experiment], f"tags.evalsweep = '{key}'")
            mlflow_run = (
                matches[0] if matches else self._client.create_run(self._experiment, None, {"evalsweep": key}, run)
            )
            self._runs[run] = mlflow_run.info.run_id
        metrics = [Metric(point.name, point.value, round(point.time * 1000), point.step) for point in points]
        for start in range(0, len(metrics), 1000):  # It takes no more at once.
            self._client.log_batch(self._runs[run], metrics[start : start + 1000])

    def close(self) -> None:
        for run in self._runs.values():
            self._client.set_terminated(run)


_KINDS: dict[str, Callable[[str], Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "mlflow": MLflow}
_connected: dict[Target, Tracker] = {}


@dataclass(frozen=True, slots=True)
class SendPoints:
    """Sends each run's points to one tracker, which stays connected until the last call."""

    target: Target
    runs: dict[str, list[Point]]
    is_last: bool

    def run(self) -> None:
        if self.runs and self.target not in _connected:
            _connected[self.target] = _KINDS[self.target.tracker](self.target.place)
        for run, points in self.runs.items():
            _connected[self.target].log(run, points)
        if self.is_last and self.target in _connected:
            _connected.pop(self.target).close()
