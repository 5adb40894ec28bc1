"""Checkpoints as trainers leave them: half written, deleted, distributed, or without a tokenizer."""

import shlex
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from evalsweep.orchestrator import Store
from support import tiny
from support.user import count_right_responses, finish, is_running, read_trace, scripted, values, wait_for


def steps(user):
    return set(Store(user.store).scores()["step"].to_pylist())


@pytest.mark.slow
@pytest.mark.ray
def test_watch_waits_for_a_half_written_checkpoint_and_gives_its_worker_back(user, model):
    trace, folder = user.folder / "trace", user.folder / "run"
    driver = user.launch("-c", "run", "-t", "choose", *scripted(trace=trace), "--watch", "--idle-release", 1)
    wait_for(lambda: "waiting: the checkpoint run does not exist" in driver.errors.read_text())
    whole, short, growing = (tiny.copy(model, folder / f"checkpoint-{step}", change=step) for step in (1, 2, 3))
    content = (short / "model.safetensors").read_bytes()
    (short / "model.safetensors").write_bytes(content[:-1000])

    def grow():
        """It has its full size, and other content every moment."""
        tiny.change_weight(growing, 1 + int(time.time() * 10) % 255)
        return steps(user) and "checkpoint-2/model.safetensors is incomplete" in driver.errors.read_text()

    wait_for(grow)
    wait_for(lambda: grow() and not is_running(read_trace(trace)[0]["pid"]), 20)
    assert steps(user) == {1} and len(read_trace(trace)) == 200
    (short / "model.safetensors").write_bytes(content)
    wait_for(lambda: steps(user) == {1, 2, 3})
    driver.send_signal(signal.SIGUSR1)
    outcome = finish(driver, status=128 + signal.SIGUSR1)
    assert (outcome["problems"], outcome["requests"]["total"], len(read_trace(trace))) == ([], 600, 600)
    assert count_right_responses(user, whole, short, growing) == 600


@pytest.mark.slow
def test_checkpoint_that_is_written_again_ends_with_the_score_of_its_last_files(user, model):
    first, again = tiny.training_run(model, user.folder / "run", [1, 2])
    gate, trace = user.folder / "gate", user.folder / "trace"
    gate.touch()
    sweep = user.write_sweep(checkpoints=[first, again], tasks=["choose"], watch=True, idle_exit=1, stage="stage")
    driver = user.launch(sweep, *scripted(gate=gate, trace=trace))
    wait_for(lambda: len(read_trace(trace)) == 10 and len(list(user.folder.glob("stage/*/model.safetensors"))) == 2)
    for change in (7, 8):
        shutil.rmtree(again)
        tiny.copy(model, again, change=change)
        wait_for(lambda: user.query("status")[0]["requests"]["total"] == 200 * (change - 4))  # noqa: B023
    gate.unlink()

    assert finish(driver)["scores"] == user.query("scores")
    assert count_right_responses(user, first, again) == 400
    assert list((user.folder / "stage").iterdir()) == []


@pytest.mark.slow
def test_loaded_checkpoint_is_finished_and_one_deleted_before_its_turn_is_a_gap(user, model):
    old, new = tiny.training_run(model, user.folder / "run", [1, 2])
    (user.folder / "run" / "step_3").mkdir()
    gate, trace = user.folder / "gate", user.folder / "trace"
    gate.touch()
    driver = user.launch("-c", "run", "-t", "choose", *scripted(gate=gate, trace=trace), "--watch", "--idle-exit", 1)
    wait_for(lambda: len(read_trace(trace)) == 10)
    loaded = wait_for(lambda: user.query("status")[0]["workers"])[0]["checkpoint"]
    shutil.rmtree(old)
    shutil.rmtree(new)
    gate.unlink()
    outcome = finish(driver, status=1)
    assert (loaded, steps(user)) == ("run@1", {1}) or (loaded, steps(user)) == ("run@2", {2})
    lost = 3 - steps(user).pop()
    assert f"step_{lost}" in outcome["problems"][0] and "step_3 is incomplete" in outcome["problems"][1]
    gaps = [(gap["step"], gap["state"]) for gap in user.query("status")[0]["gaps"]]
    assert gaps == [(lost, "lost"), (3, "unfinished")]
    assert f"lost: run@{lost}; unfinished: run@3" in user.call("status").stdout


@pytest.mark.slow
@pytest.mark.parametrize("linked", [True, False], ids=["links", "copies"])
def test_staged_checkpoints_outlive_their_trainer_and_a_killed_driver(user, model, linked, request):
    kept = tiny.training_run(model, user.folder / "reference", [1, 2, 3])
    run = Path(shutil.copytree(user.folder / "reference", user.folder / "run"))
    stage = run / "stage" if linked else Path("/dev/shm", f"evalsweep-{user.env['TEST_OWNER']}")
    request.addfinalizer(lambda: shutil.rmtree(stage, ignore_errors=True))
    gate, trace = user.folder / "gate", user.folder / "trace"
    gate.touch()
    arguments = ("-c", "run", "-t", "choose", *scripted(gate=gate, trace=trace), "--stage", stage)
    driver = user.launch(*arguments)
    wait_for(lambda: len(read_trace(trace)) == 10 and len(list(stage.glob("*/model.safetensors"))) == 3)
    assert (run / "step_1" / "model.safetensors").stat().st_nlink == 1 + linked
    for name in ("step_1", "step_2"):
        shutil.rmtree(run / name)
    driver.kill()
    driver.communicate()
    assert [row["name"] for row in user.query("gc") if row["kind"] == "staged copy"] == ["run@3"]
    gate.unlink()
    user.run(*arguments, "--limit", 10, "--steps", 1)
    assert len(list(stage.iterdir())) == 3, "a smaller sweep took the only copy of a checkpoint"
    kept += tiny.training_run(model, run, [4])
    outcome = user.run(*arguments)
    assert {row["path"] for row in outcome["scores"]} == {str(run / f"step_{step}") for step in (1, 2, 3, 4)}
    assert count_right_responses(user, *kept) == 840
    assert list(stage.iterdir()) == [] and (run / "step_3" / "model.safetensors").stat().st_nlink == 1
    assert user.run(*arguments, "--last", 1)["seconds"]["hashing"] == 0


@pytest.mark.slow
def test_watch_leaves_out_a_checkpoint_whose_name_is_taken_and_goes_on(user, model):
    tiny.training_run(model, user.folder / "a" / "run", [1])
    driver = user.launch("-c", "*/run", "-t", "choose", *scripted(), "--watch")
    wait_for(lambda: steps(user) == {1})
    tiny.training_run(model, user.folder / "b" / "run", [2])
    wait_for(lambda: "left out:" in driver.errors.read_text())
    tiny.training_run(model, user.folder / "a" / "run", [3])
    wait_for(lambda: 3 in steps(user))
    driver.send_signal(signal.SIGUSR1)
    finish(driver, status=128 + signal.SIGUSR1)
    assert steps(user) == {1, 3}
    (notice,) = [line for line in driver.errors.read_text().splitlines() if "left out:" in line]
    assert "would both be the model 'run'" in notice and notice.endswith("/a/run keeps the name.")


def test_newest_comes_first_and_then_the_gaps_are_halved(user, model):
    tiny.training_run(model, user.folder / "run", range(0, 1100, 100))
    plan = user.run("-c", "run", "-t", "choose", "--every", 200, "--steps", "200:", "--dry-run")["plan"]
    assert [row["step"] for row in plan] == [1000, 200, 600, 800, 400]
    assert "has the steps 0 to 1000, and none is picked" in user.refused(
        "-c", "run", "-t", "choose", "--steps", "2000:"
    )


def test_tokenizer_of_the_parent_folder_is_used_and_named(returning, finished, model):
    checkpoint = tiny.copy(model, returning.folder / "run" / "checkpoint-1")
    for file in [*checkpoint.glob("tokenizer*"), checkpoint / "chat_template.jinja"]:
        file.rename(checkpoint.parent / file.name)
    result = returning.call("run", *returning.data, "-c", "run", "-t", "choose", "--engine", "hf")
    assert "checkpoints of run that have no tokenizer use that of run." in result.stderr
    assert "0 requests computed, 200 reused" in result.stderr
    (checkpoint.parent / "tokenizer.json").write_text("")
    assert "its tokenizer cannot be loaded" in returning.refused("-c", "run", "-t", "choose")


@pytest.mark.slow
def test_real_fsdp_checkpoint_is_converted_once_by_the_command_that_is_suggested(returning, finished, model):
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import load_file

    folder = returning.folder / "my run; $(touch pwned)" / "checkpoint-5"
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    weights = load_file(model / "model.safetensors")
    dcp.save({"model": weights}, checkpoint_id=folder / "pytorch_model_fsdp_0", no_dist=True)
    arguments = ("-c", folder.parent, "--engine", "hf", "--model", "sharded")
    error = returning.refused(*arguments, "-t", "choose")
    assert "is a distributed checkpoint of FSDP" in error
    assert "exited with status 1" in returning.refused(*arguments, "-t", "choose", "--convert", "false {src} {dst}")

    command = f"{Path(sys.executable).parent}/{shlex.split(error.partition('--convert ')[2])[0]}"
    first = returning.call("run", *returning.data, *arguments, "-t", "choose", "--convert", command)
    second = returning.call("run", *returning.data, *arguments, "-t", "write", "--convert", command, "--dry-run")
    assert "converting sharded@5" in first.stderr and "convert" not in second.stderr and "write" in second.stdout
    original = (row for row in finished[1]["scores"] if (row["step"], row["task"]) == (20, "choose"))
    assert values(returning.query("scores", "-m", "sharded")) == values(original)
    assert not list(returning.folder.rglob("pwned"))
    assert "converted copy" in [row["kind"] for row in returning.query("gc", "--yes")]
    assert list((returning.store / "converted").iterdir()) == []
