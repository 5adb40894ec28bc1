"""A start of our own Ray that never answers, as when `ray.init` waits for a stalled head."""

import contextlib

import psutil
import pytest

from evalsweep.orchestrator import cluster
from evalsweep.tasks.errors import InputError
from evalsweep.workers.messages import Deadlines, Notice
from evalsweep.workers.process.child import Child
from support.user import alive


@pytest.fixture
def stall(monkeypatch):
    """Freezes the first pools as they start, and gives them little time. Returns their processes."""

    def stall(count):
        frozen = []

        def start_child(*arguments):
            child = Child(*arguments)
            if len(frozen) < count:
                frozen.append(psutil.Process(child._process.pid))
                frozen[-1].suspend()
            return child

        monkeypatch.setattr(cluster, "Child", start_child)
        monkeypatch.setattr(cluster, "_START_SECONDS", (0.2,) * count + cluster._START_SECONDS[count:])
        monkeypatch.setattr(cluster, "_PAUSES", (0, 0, 0))
        return frozen

    return stall


def open_cluster(folder, events):
    return contextlib.closing(cluster.Cluster(None, None, Deadlines(0, 0), folder / "log", events.append, 0))


@pytest.mark.slow
def test_start_that_never_answers_is_ended_and_the_next_one_gets_its_messages(stall, tmp_path):
    frozen, events = stall(1), []
    with open_cluster(tmp_path, events) as ray:
        assert len(ray.survey().nodes) == 1
        assert len(frozen) == 1 and not alive(frozen)
        assert isinstance(events[0], Notice) and "trying again" in events[0].text


def test_ray_that_never_starts_is_an_error_after_four_tries(stall, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_STOP_SECONDS", 0)
    frozen = stall(4)
    with open_cluster(tmp_path, []) as ray, pytest.raises(InputError, match=r"Ray did not start within 0\.2 s"):
        ray.survey()
    assert len(frozen) == 4 and not alive(frozen)
