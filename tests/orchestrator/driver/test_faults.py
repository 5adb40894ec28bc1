"""No fault may leave a plausible wrong score."""

import contextlib
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from support import tiny
from support.user import DEFINITIONS, alive, count_right_responses, finish, read_trace, scripted, wait_for

pytestmark = pytest.mark.slow

SCRIPTED = ("--engine", "scripted")


def test_nan_leaves_its_task_and_group_unscored_and_the_rerun_retries_only_that(user, model, mirror):
    arguments = ("-c", model, "-t", "exam", *SCRIPTED)
    broken = user.run(*arguments, "--engine-arg", "nan_on=is what 3", status=1)
    failed = broken["requests"]["failed"]
    assert broken["status"] == "incomplete" and 0 < failed < 100
    assert {row["task"] for row in user.query("scores")} == {"choose", "judge"}
    assert f"either has no score for tiny: {failed} request(s) failed" in broken["problems"][0]
    mended = user.run(*arguments)
    assert mended["requests"]["computed"] == failed
    assert {row["task"] for row in mended["scores"]} == {"choose", "judge", "either", "exam::paper", "exam"}


def test_model_that_outputs_nan_gets_no_score(user, model, engine):
    weights = tiny.copy(model, user.folder / "diverged") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\xc0\x7f")
    outcome = user.run("-c", "diverged", "-t", "choose,write", "--engine", engine, status=1)
    assert (outcome["requests"]["failed"], outcome["scores"]) == (250, [])


@pytest.mark.ray
def test_killed_worker_is_replaced_and_its_engines_processes_end(user, model):
    children, gate, trace = (user.folder / name for name in ("children", "gate", "trace"))
    gate.touch()
    driver = user.launch("-c", model, "-t", "choose", *scripted(children=children, gate=gate, trace=trace))
    wait_for(lambda: len(read_trace(trace)) == 10)
    started = [psutil.Process(int(pid)) for pid in children.read_text().split()]
    psutil.Process(read_trace(trace)[0]["pid"]).kill()
    wait_for(lambda: not alive(started), 5)
    gate.unlink()
    outcome = finish(driver)
    assert (len(started), outcome["engines"]["starts"], outcome["requests"]["computed"]) == (2, 2, 200)
    assert count_right_responses(user, model) == 200
    wait_for(lambda: not user.processes(), 2)


@pytest.mark.ray
def test_engines_that_hang_are_killed_at_their_deadline_and_one_that_computes_is_not(user, model):
    slow, stuck, unstartable = tiny.training_run(model, user.folder / "run", [1, 2, 3])
    gate, trace = user.folder / "gate", user.folder / "trace"
    gate.touch()
    checkpoints = [
        {"path": slow, "engine_args": {"gate": gate, "trace": trace}},
        {"path": stuck, "engine_args": {"hang_once": user.folder / "hung"}},
        {"path": unstartable, "engine_args": {"hang_on_load": True}},
    ]
    sweep = user.write_sweep(checkpoints=checkpoints, tasks=["choose"], engine="scripted")
    driver = user.launch(sweep, "--stall-timeout", 2, "--load-timeout", 3)
    wait_for(lambda: len(read_trace(trace)) == 10)
    time.sleep(4)
    gate.unlink()
    outcome = finish(driver, status=1)
    stderr = " ".join(driver.errors.read_text().split())
    assert "hung on run@1" not in stderr and len(read_trace(trace)) == 200
    assert (
        "run@2 (no progress within the --stall-timeout of 2 s), and was killed. Its log ends: entering the kernel"
        in stderr
    )
    assert (
        "run@3 (not ready within the --load-timeout of 3 s), and was killed. Its log ends: waiting for rank 1" in stderr
    )
    assert ["step_3: it could not be loaded" in problem for problem in outcome["problems"]] == [True]
    assert count_right_responses(user, slow, stuck) == 400
    wait_for(lambda: not user.processes(), 2)


def test_file_whose_reading_hangs_fails_its_checkpoint_alone(user, model):
    stuck, good = tiny.training_run(model, user.folder / "run", [1, 2])
    gate, trace = user.folder / "gate", user.folder / "trace"
    gate.touch()
    later = tiny.training_run(model, user.folder / "run", [3])[0]
    sweep = user.write_sweep(checkpoints=[later, good, stuck], tasks=["choose"])
    driver = user.launch(sweep, *scripted(gate=gate, trace=trace), "--load-timeout", 3)
    wait_for(lambda: len(read_trace(trace)) == 10)
    (stuck / "model.safetensors").unlink()
    os.mkfifo(stuck / "model.safetensors")
    gate.unlink()
    (problem,) = finish(driver, status=1)["problems"]
    assert "step_1: no file of it could be read within the --load-timeout" in problem
    assert count_right_responses(user, good, later) == 400


def test_out_of_memory_halves_the_batch_for_all_like_checkpoints_a_bounded_number_of_times(user, model):
    first, second, third = tiny.training_run(model, user.folder / "run", [1, 2, 3])
    checkpoints = [
        {"path": path, "engine_args": {"fits_at": 99 if path == third else 2}} for path in (first, second, third)
    ]
    sweep = user.write_sweep(checkpoints=checkpoints, tasks=["choose"], engine="scripted")
    result = user.call("run", *user.data, sweep, status=1)
    assert [result.stderr.count(f"ran out of memory on run@{step}") for step in (1, 2, 3)] == [2, 0, 4]
    assert "step_3: its engine failed 5 times (MemoryError" in result.stderr
    assert count_right_responses(user, first, second) == 400


def test_request_that_always_crashes_the_engine_fails_alone(user, model, mirror):
    row = json.loads((mirror / "tests/sums/default/test.jsonl").read_text().splitlines()[3])
    poison = json.dumps(f"What is {row['a']} + {row['b']}?\nAnswer: {row['a'] + row['b']}")
    outcome = user.run("-c", model, "-t", "choose,write", *scripted(crash_on=poison), status=1)
    assert (outcome["requests"]["failed"], outcome["requests"]["computed"]) == (1, 249)
    assert "1 request(s) failed (sample 3 ends the engine: RuntimeError: scripted crash)" in outcome["problems"][0]
    assert {row["task"] for row in outcome["scores"]} == {"write"}
    assert outcome["engines"]["starts"] <= 6


def test_bad_checkpoints_and_pairings_leave_the_rest_running(user, model):
    for number, name in enumerate(("good", "cut", "changing", "vanishing")):
        tiny.copy(model, user.folder / name, change=number)
    with (user.folder / "cut" / "model.safetensors").open("r+b") as weights:
        weights.truncate(10_000)
    checkpoints = [
        "cut",
        "./absent",
        {"path": "changing", "engine_args": {"touch_on_load": True}},
        {"path": "vanishing", "engine_args": {"delete_on_load": True}},
        {"path": "good", "model": "narrow", "engine_args": {"max_model_len": 8}},
        "good",
    ]
    outcome = user.run(user.write_sweep(checkpoints=checkpoints, tasks=["choose"], engine="scripted"), status=1)
    assert {row["model"] for row in user.query("scores")} == {"good"}
    causes = [
        "absent does not exist",
        "cut/model.safetensors is incomplete",
        "narrow@good cannot take choose: sample 0: its prompt has",
        "changing/model.safetensors changed after it was hashed",
        "disappeared before it was loaded",
    ]
    for cause, problem in zip(causes, outcome["problems"], strict=True):
        assert cause in problem
    assert user.query("status")[0]["problems"] == outcome["problems"]


def test_worker_that_cannot_load_leaves_the_checkpoints_to_the_others(user, model):
    for step in range(4):
        tiny.copy(model, user.folder / "run" / f"step_{step}", change=step)
    arguments = ("--engine-arg", f"first_worker_is_broken={user.folder / 'broken'}", "--engine-arg", "delay=0.005")
    result = user.call("run", *user.data, "-c", "run", "-t", "choose", *SCRIPTED, "--workers", 2, *arguments)
    assert result.stderr.count("could not load") == 1
    assert "complete: 800 requests computed" in result.stderr


def test_failing_scorers_fail_alone_and_keep_their_responses(user, model):
    folder = shutil.copytree(DEFINITIONS, user.folder / "definitions")
    for name in ("raises", "dies", "spins"):
        (folder / f"{name}.yaml").write_text(
            f"include: choose.yaml\ntask: {name}\nfewshot_split: null\nprocess_results: !function {name}.score\n"
        )
    (folder / "raises.py").write_text("def score(doc, results):\n    return 1 / 0\n")
    (folder / "dies.py").write_text("import os\ndef score(doc, results):\n    os._exit(7)\n")
    (folder / "spins.py").write_text("def score(doc, results):\n    while True:\n        pass\n")
    arguments = ("--include-path", folder, "-c", model, *SCRIPTED)
    outcome = user.run(*arguments, "-t", "raises,dies,spins,write", "--score-timeout", 8, status=1)
    assert {row["task"] for row in outcome["scores"]} == {"write"}
    dies, raises, spins = sorted(outcome["problems"])
    assert "raises could not be scored for tiny: ZeroDivisionError" in raises
    assert "dies could not be scored for tiny: its process died" in dies
    assert "spins could not be scored for tiny: it did not finish within 8 s" in spins

    (folder / "raises.py").write_text("def score(doc, results):\n    return {'acc': 0.25}\n")
    mended = user.run(*arguments, "-t", "raises")
    assert mended["engines"]["starts"] == 0
    assert [(row["metric"], row["value"]) for row in mended["scores"]] == [("acc", 0.25)]


@pytest.fixture
def small_disk(user):
    """Puts the user's store on a filesystem of 8 MB, in a mount namespace. Yields the path to it from outside."""
    shutil.move(user.store, user.folder / "prepared")
    user.store.mkdir()
    script = "mount -t tmpfs -o size=8m tmpfs .evalsweep && cp -r prepared/* .evalsweep && echo ready && read _"
    if not shutil.which("unshare"):
        pytest.skip("needs util-linux's unshare")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script], cwd=user.folder, **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs user namespaces, to mount a small filesystem")
        user.command[:0] = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials", "--wd"]
        yield Path(f"/proc/{holder.pid}/root{user.store}")


def test_full_disk_is_a_clear_error_and_leaves_a_sound_store(user, model, small_disk):
    gate, trace = user.folder / "gate", user.folder / "trace"
    gate.touch()
    arguments = ("-c", model, "-t", "choose", *scripted(gate=gate, trace=trace))
    driver = user.launch(*arguments)
    wait_for(lambda: len(read_trace(trace)) == 10)
    wait_for(lambda: user.query("status")[0]["requests"]["done"] == 10)
    with pytest.raises(OSError, match="No space left"):
        (small_disk / "filler").write_bytes(bytes(8 << 20))
    gate.unlink()
    outcome = finish(driver, status=1)
    assert "disk is full" in outcome["problems"][0] or "No space left" in outcome["problems"][0]
    (small_disk / "filler").unlink()
    assert user.run(*arguments)["requests"]["reused"] == outcome["requests"]["computed"] >= 10
    assert count_right_responses(user, model) == 200
    assert {row["state"] for row in user.query("doctor", "--rebuild") if row["check"] != "filesystem"} == {"ok"}


@pytest.mark.slow
@pytest.mark.ray
def test_ray_that_times_out_on_starting_is_started_again(user, model):
    driver = user.launch("-c", model, "-t", "choose", *scripted())
    frozen = []
    while not frozen:
        assert driver.poll() is None
        with contextlib.suppress(psutil.Error):
            named = (process for process in psutil.process_iter(["name"]) if process.info["name"] == "gcs_server")
            frozen = [process for process in named if process.environ().get("TEST_OWNER") == user.env["TEST_OWNER"]]
        time.sleep(0.02)
    frozen[0].suspend()
    assert finish(driver)["status"] == "complete" and "trying again" in driver.errors.read_text()
    wait_for(lambda: not user.processes(), 20)


def test_shard_that_is_cut_short_is_rebuilt(returning, finished):
    before = returning.query("samples", "-t", "choose")
    for shard in returning.store.glob("shards/*/*"):
        shard.write_bytes(shard.read_bytes()[:-100])
    assert "is missing or damaged" in returning.call("samples", status=2).stderr
    assert returning.run("-c", finished[0][1], "-t", "choose", "--engine", "hf")["requests"]["computed"] == 0
    assert returning.query("samples", "-t", "choose") == before
