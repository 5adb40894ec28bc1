"""The task process comes back after it has died, and only the call that it died in fails."""

import contextlib
import os
import signal
from types import SimpleNamespace

import pytest

from evalsweep.orchestrator.forks import CallFailed, TimedOut
from evalsweep.orchestrator.task_process import TaskProcess
from support.calls import Wait
from support.user import SUPPORT, is_running, wait_for

GET_PID = SimpleNamespace(run=os.getpid)


@pytest.fixture
def process(tmp_path):
    with contextlib.closing(TaskProcess(tmp_path / "log", trust_remote_code=False)) as process:
        yield process


@pytest.mark.parametrize("is_noticed", [True, False])
def test_process_that_dies_while_idle_is_restarted_for_the_next_call(process, is_noticed):
    first = process.submit(GET_PID).result()
    os.kill(first, signal.SIGKILL)
    if is_noticed:
        wait_for(lambda: not is_running(first))
    assert process.submit(GET_PID).result() != first


def test_call_that_ends_the_process_fails_alone(process):
    fatal, following = process.submit(SimpleNamespace(run=os.abort)), process.submit(GET_PID)
    with pytest.raises(CallFailed, match="its process died"):
        fatal.result()
    assert is_running(following.result())


@pytest.fixture
def parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT.parent))
    (tmp_path / "gate").touch()
    with contextlib.closing(TaskProcess(tmp_path / "log", trust_remote_code=False, parallel=3)) as process:
        yield process


def test_forks_run_side_by_side_and_one_that_hangs_or_dies_fails_alone(parallel, tmp_path):
    hanging, dying, sound = (parallel.submit(Wait(tmp_path / "gate", limit)) for limit in (0.5, None, None))
    os.kill(dying.note.result(60), signal.SIGKILL)
    assert str(dying.exception()) == "its process died"
    assert isinstance(hanging.exception(), TimedOut)
    (tmp_path / "gate").unlink()
    assert sound.result() == sound.note.result()


def test_calls_that_run_alone_wait_for_each_other_and_for_no_other(parallel, tmp_path):
    first, second = (parallel.submit(Wait(tmp_path / "gate", runs_alone=True)) for _ in range(2))
    first.note.result(60)
    parallel.submit(Wait(tmp_path / "open")).result(60)
    assert not second.note.done()
    (tmp_path / "gate").unlink()
    assert second.result(60) != first.result()


def test_fork_is_kept_only_for_calls_that_leave_no_state_and_is_replaced_if_it_dies(parallel, tmp_path):
    def pid(*, leaves_no_state):
        return parallel.submit(Wait(tmp_path / "open", leaves_no_state=leaves_no_state)).result(60)

    pids = [pid(leaves_no_state=kept) for kept in (True, False, True, False)]
    assert pids[0] == pids[2] and len(set(pids)) == 3
    os.kill(pids[0], signal.SIGKILL)
    wait_for(lambda: not is_running(pids[0]))
    assert pid(leaves_no_state=True) not in pids
