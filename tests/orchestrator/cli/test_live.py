"""`cancel` and `logs` reach a run through its store."""

import contextlib
import os
import pty
import signal
import sqlite3
import subprocess
import sys

import pytest

from evalsweep.orchestrator.history.rows import run_rows
from evalsweep.orchestrator.run_log import RunLog
from support import tiny
from support.user import finish, scripted, wait_for

OWN_TASK = """task: mine
dataset_path: tests/sums
test_split: test
doc_to_text: "{{a}} + {{b}} ="
doc_to_target: "{{a + b}}"
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
"""


def wait_until_held(user, runs=1):
    wait_for(lambda: [run["requests"]["done"] for run in run_rows(user.store)][:runs] == [10] * runs)


def change_runs(user, assignment):
    with contextlib.closing(sqlite3.connect(user.store / "results.db", timeout=60)) as database, database:
        database.execute(f"UPDATE runs SET {assignment}")


def own_task(user, hook, code):
    """Writes the task `mine`, whose `hook` is the function `f` of this code, and returns the flags that name it."""
    (folder := user.folder / "defs").mkdir()
    (folder / "mine.yaml").write_text(f"{OWN_TASK}{hook}: !function own.f\n")
    (folder / "own.py").write_text(code)
    return "--include-path", "defs", "-t", "mine", "--limit", 3


@pytest.mark.ray
def test_run_on_another_host_is_cancelled_in_order_and_resumes(user, model, gate):
    sweep = ("-c", model, "-t", "choose", *scripted(gate=gate))
    driver = user.launch(*sweep)
    wait_until_held(user)
    change_runs(user, "host = 'login-2', pid = 0")  # No signal could reach it.
    said = user.call("cancel").stderr
    assert "run 1 was cancelled by " in said and "10 of 200 requests are done. Run the same command to resume." in said
    assert finish(driver, status=130)["status"] == "interrupted"
    assert "run 1 was cancelled by " in driver.errors.read_text()
    wait_for(lambda: not user.processes(), 15)
    assert "run 1 has already ended, as interrupted" in user.call("cancel", 1, status=2).stderr
    gate.unlink()
    user.marks = frozenset()
    assert user.run(*sweep)["requests"] == {"total": 200, "computed": 190, "reused": 10, "failed": 0, "pending": 0}


def test_run_is_found_and_cancelled_while_it_prepares_a_task(user, model):
    flags = own_task(user, "process_docs", "import time\ndef f(docs):\n    print('reading')\n    time.sleep(600)\n")
    driver = user.launch("-c", model, *flags, *scripted())
    wait_for(lambda: run_rows(user.store) and "reading" in user.call("logs").stdout)
    assert "evalsweep: preparing mine" in user.call("logs", "--brief").stdout
    user.call("cancel")
    assert finish(driver, status=130)["status"] == "interrupted"
    assert [run["state"] for run in user.query("status")] == ["interrupted"]


def test_cancel_takes_only_the_run_that_is_named_and_tells_of_one_that_hangs_or_is_dead(user, model, gate):
    assert "no run is using the store" in user.call("cancel", status=2).stderr
    assert "has a log" in user.call("logs", status=2).stderr
    drivers = []
    for checkpoint in tiny.training_run(model, user.folder / "run", (1, 2)):
        drivers.append(user.launch("-c", checkpoint, "-t", "choose", *scripted(gate=gate)))
        wait_until_held(user, len(drivers))
    assert "runs 1, 2 are using this store" in user.call("cancel", status=2).stderr
    assert "there is no run 3" in user.call("cancel", 3, status=2).stderr
    shown = user.call("logs")
    assert "runs 1, 2 are running" in shown.stderr and "run@2" in shown.stdout and "run@1" not in shown.stdout
    assert user.call("cancel", 2, "--wait", 0).stderr == "run 2 has been asked to stop.\n"
    finish(drivers[1], status=130)
    assert "run@1" in user.call("logs").stdout

    os.kill(pid := run_rows(user.store)[1]["pid"], signal.SIGKILL)
    drivers[0].communicate()
    assert f"run 1 is dead: process {pid} on " in user.call("cancel", 1, status=2).stderr
    assert user.call("logs", 1, "-f").stderr == "run 1 was killed: 10 of 200 requests are done.\n"
    # Another host cannot tell a run that has just died from one that hangs.
    change_runs(user, "host = 'login-2'")
    assert f"If it hangs, kill process {pid} on login-2" in user.call("cancel", "--wait", 1, status=1).stderr
    change_runs(user, "log = NULL")
    assert "takes no request to stop" in user.call("cancel", status=2).stderr
    assert "run 1 has no log" in user.call("logs", 1, status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("call", ["sweep()", "(thread := Thread(target=sweep)).start(), thread.join()"])
def test_cancelled_python_call_returns_and_its_script_goes_on(user, model, mirror, gate, call):
    settings = {"checkpoints": [str(model)], "tasks": ["choose"], "engine": "scripted", "data_dir": str(mirror)}
    settings |= {"include_path": [str(user.data[1])], "engine_args": {"gate": str(gate)}}
    script = "from threading import Thread\nfrom evalsweep import Sweep, run\n"
    script += f"def sweep(): print(run(Sweep(**{settings})).status)\n{call}\nprint('going on')"
    process = subprocess.Popen([sys.executable, "-c", script], cwd=user.folder, env=user.env, stdout=subprocess.PIPE)
    wait_for(lambda: run_rows(user.store))
    user.call("cancel")
    assert process.communicate(timeout=60)[0] == b"interrupted\ngoing on\n" and process.returncode == 0


def test_logs_follows_a_run_in_a_terminal_to_its_end(user, model, gate):
    reading, writing = pty.openpty()
    driver = user.start("run", *user.data, "-c", model, "-t", "choose", *scripted(gate=gate), stderr=writing)
    os.close(writing)
    wait_until_held(user)
    follower = user.start("logs", "-f")
    before = [*iter(lambda: follower.stdout.readline().partition(" evalsweep: ")[2][:13], "tiny: running")]
    assert "tiny: done" not in before and follower.poll() is None
    gate.unlink()
    with pytest.raises(OSError), os.fdopen(reading, "rb", buffering=0) as terminal:
        while terminal.read(4096):
            pass
    driver.communicate()
    rest, said = follower.communicate(timeout=60)
    assert rest.endswith("evalsweep: tiny: done\n") and said == "run 1 is complete: 200 of 200 requests are done.\n"
    assert user.call("logs", "-n", 1).stdout == rest.splitlines(keepends=True)[-1]


def test_scorers_error_names_its_line_and_the_log_has_the_trace_as_plain_text(user, model):
    code = "import json\ndef f(doc, results):\n    print('\\x1b]0;title\\x07', results[0])\n    return parse('{')\n"
    code += "def parse(text):\n    return json.loads(text)\n"
    (problem,) = user.run("-c", model, *own_task(user, "process_results", code), *scripted(), status=1)["problems"]
    assert "mine could not be scored for tiny: JSONDecodeError: " in problem and " in defs/own.py, line 6." in problem
    log = problem.partition("The log ")[2].removesuffix(" has the full trace.")
    assert "line 4, in f" in (user.folder / log).read_text()
    shown = user.call("logs").stdout
    assert "line 4, in f" in shown and r"\x1b]0;title\x07" in shown and "\x1b" not in shown
    brief = user.call("logs", "--brief").stdout
    assert "evalsweep: error: mine could not be scored" in brief and "title" not in brief


def test_line_is_shown_when_it_is_whole_and_no_secret_is_written(tmp_path):
    log = RunLog(path := tmp_path / "logs" / "run.log")
    assert not list(log.new_lines(is_final=False))
    log.write("notice: http://me:hunter2@server/v1 is slow")
    with path.open("ab", buffering=0) as stream:
        stream.write("\x1b[36m(Worker)\x1b[0m 10%\r20%\r\nhalf of \u00e9".encode()[:-1])
        own, *others = log.new_lines(is_final=False)
        assert others == ["(Worker) 10%", "20%"] and own.endswith("is slow") and "hunter2" not in own
        stream.write(b"\xa9\n\xff cut")
    assert list(log.new_lines(is_final=True)) == ["half of \u00e9", r"\xff cut"]
