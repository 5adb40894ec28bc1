"""The task process comes back after it has died, and only the call that it died in fails."""

import contextlib
import os
import signal
from types import SimpleNamespace

import pytest

from evalsweep.orchestrator.forks import CallFailed
from evalsweep.orchestrator.task_process import TaskProcess
from support.user import is_running, wait_for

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
