"""Kills and signals the installed command, on real Ray. The runs that check what is left need neither."""

import json
import os
import signal
import time

import pytest

from evalsweep.orchestrator.history.rows import run_rows
from support.user import alive, read_trace, values, wait_for

pytestmark = pytest.mark.cold


def saved(user):
    return next((run["requests"]["done"] for run in run_rows(user.store) if run["state"] == "running"), 0)


def test_killed_run_repeats_only_its_last_second(user, model):
    trace = user.folder / "trace"
    arguments = ["-c", model, "-t", "choose,write", "--engine", "scripted", "--engine-arg", f"trace={trace}"]
    driver = user.start("run", *user.data, *arguments, "--engine-arg", "delay=0.04")
    wait_for(lambda: len(read_trace(trace)) >= 110)
    (running,) = user.query("status")
    assert running["state"] == "running"
    assert [(worker["pid"], worker["checkpoint"]) for worker in running["workers"]] == [
        (read_trace(trace)[0]["pid"], "tiny")
    ]
    processes = user.processes()
    driver.kill()
    killed_at = time.time()
    driver.communicate()
    wait_for(lambda: not alive(processes) and not user.processes(), 15)
    before = read_trace(trace)
    assert user.query("status")[0]["state"] == "killed"

    user.marks = frozenset()
    resumed = user.run(*arguments, "--workers", 2)
    again = {line["key"] for line in read_trace(trace)[len(before) :]}
    assert resumed["requests"]["computed"] == len(again) < 250 - 80
    assert len(again | {line["key"] for line in before}) == 250
    assert all(line["time"] > killed_at - 1 for line in before if line["key"] in again)
    assert values(resumed["scores"]) == values(user.run(*arguments, "--force")["scores"])


@pytest.mark.slow
def test_killed_run_on_a_real_engine_resumes_to_the_undisturbed_scores(user, model, engine):
    # Sampled, so that an answer would show it if it depended on the worker or on its neighbours.
    arguments = ["-c", model, "-t", "write,choose", "--engine", engine, "--gen", "temperature=0.8", "--gen", "top_k=20"]
    arguments += ["--gen", "max_gen_toks=40", "--gen", "until=never"]
    driver = user.start("run", *user.data, *arguments, "--engine-arg", "max_num_seqs=1")
    done = wait_for(lambda: saved(user))
    processes = user.processes()
    driver.kill()
    driver.communicate()
    wait_for(lambda: not alive(processes) and not user.processes(), 15)

    user.marks = frozenset()
    resumed = user.run(*arguments, "--workers", 2)
    assert done <= resumed["requests"]["reused"] < 250
    responses = {(row["task"], row["doc_id"]): row["responses"] for row in user.query("samples")}
    undisturbed = user.run(*arguments, "--force")
    assert undisturbed["requests"]["computed"] == 250
    assert values(resumed["scores"]) == values(undisturbed["scores"])
    for row in user.query("samples"):
        assert responses[row["task"], row["doc_id"]] == pytest.approx(row["responses"], abs=1e-3)
    assert len({texts[0] for (task, _), texts in responses.items() if task == "write"}) > 40


@pytest.mark.parametrize(("number", "flags"), [(signal.SIGINT, []), (signal.SIGTERM, ["--force"])])
def test_signal_saves_and_exits_within_seconds(user, model, number, flags):
    arguments = ["-c", model, "-t", "choose", "--engine", "scripted", *flags]
    driver = user.start("run", *user.data, *arguments, "--engine-arg", "delay=0.1", "--json", start_new_session=True)
    wait_for(lambda: saved(user))
    processes = user.processes()
    os.killpg(driver.pid, number)  # As a terminal does.
    stdout, stderr = driver.communicate(timeout=10)
    assert driver.returncode == 128 + number
    assert "Run the same command to resume" in stderr and "Traceback" not in stderr
    wait_for(lambda: not alive(processes), 2)
    user.marks = frozenset()
    assert user.query("status")[0]["state"] == "interrupted"
    assert user.query("scores") == []
    computed = json.loads(stdout)["requests"]["computed"]
    assert 0 < computed == user.run(*arguments, "--dry-run")["requests"]["reused"]


def test_signal_while_preparing_exits_at_once(user, model):
    driver = user.start("run", *user.data, "-c", model, "-t", "predict")
    assert driver.stderr.readline() == "preparing predict\n"
    driver.send_signal(signal.SIGINT)
    _, stderr = driver.communicate(timeout=10)
    assert driver.returncode == 130 and "Traceback" not in stderr
    wait_for(lambda: not user.processes(), 2)
