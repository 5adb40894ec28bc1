"""Sweeps read checkpoints and questions from a bucket, and results can be written to one."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from support import buckets, ray_cluster, tiny
from support.user import DEFINITIONS, count_right_responses, finish, scripted, wait_for

CHOOSE = ("-t", "choose", "--limit", 10)


def whole_weights(bucket):
    """Returns the checkpoints whose weights have been fetched, and not only their header."""
    sizes = {name: (bucket.folder / name).stat().st_size for name in list(bucket.fetched) if "safetensors" in name}
    return sorted(name.split("/")[-2] for name, size in sizes.items() if bucket.fetched[name] >= size)


def test_sweep_of_a_bucket_is_that_of_its_copy_and_a_rerun_fetches_no_weights(user, model, bucket):
    checkpoints = tiny.training_run(model, bucket.folder / "run", (1, 2, 3))
    (checkpoints[0] / "optimizer.pt").write_bytes(b"state")
    (checkpoints[0] / "trainer_state.json").write_text('{"num_input_tokens_seen": 4096}')
    sweep = ("-c", f"{bucket.address}/run", "-t", "choose", *scripted())
    user.env["EVALSWEEP_CACHE_SIZE"] = "0"
    assert user.run(*sweep, "--dry-run")["requests"]["total"] == 600 and not whole_weights(bucket)

    bucket.fetched.clear()
    outcome = user.run(*sweep)
    assert count_right_responses(user, *checkpoints) == 600
    assert {(row["model"], row["step"]) for row in outcome["scores"]} == {("run", 1), ("run", 2), ("run", 3)}
    assert user.query("scores", "-c", "run@1")[0]["tokens"] == 4096
    assert bucket.fetched["run/step_2/model.safetensors"] == (model / "model.safetensors").stat().st_size
    assert "run/step_1/optimizer.pt" not in bucket.fetched
    assert not list((user.folder / "cache").rglob("*.safetensors"))

    bucket.fetched.clear()
    assert user.run(*sweep)["scores"] == outcome["scores"]
    assert user.run(*sweep, "--limit", 10)["requests"]["computed"] == 0
    assert not any("safetensors" in name for name in bucket.fetched)
    assert user.run("-c", bucket.folder / "run", "-t", "choose", *scripted())["requests"]["computed"] == 0

    tiny.change_weight(checkpoints[1], 99)
    assert user.run(*sweep)["requests"]["computed"] == 200 and whole_weights(bucket) == ["step_2"]


def test_next_checkpoint_is_fetched_while_one_runs_even_if_its_fingerprint_is_known(user, model, bucket):
    tiny.training_run(model, bucket.folder / "run", (1, 2, 3))
    gate = user.folder / "gate"
    user.env["EVALSWEEP_CACHE_SIZE"] = "0"
    for limit in (10, 20):
        gate.touch()
        bucket.fetched.clear()
        driver = user.launch("-c", f"{bucket.address}/run", "-t", "choose", "--limit", limit, *scripted(gate=gate))
        wait_for(lambda: whole_weights(bucket) == ["step_1", "step_3"])
        gate.unlink()
        assert finish(driver)["requests"]["computed"] == 120


@pytest.mark.slow
def test_watch_waits_for_a_half_uploaded_checkpoint_and_sees_it_replaced(user, model, bucket):
    half = tiny.copy(model, bucket.folder / "run" / "step_1")
    (half / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:200_000])
    tiny.training_run(model, bucket.folder / "run", ())
    sweep = ("-c", f"{bucket.address}/run", *CHOOSE, *scripted())
    assert f"{bucket.address}/run/step_1/model.safetensors is incomplete" in user.refused(*sweep)
    driver = user.launch(*sweep, "--watch")
    wait_for(lambda: "waiting: " in driver.errors.read_text())
    for change in (1, 2):
        whole = tiny.copy(model, user.folder / f"whole-{change}", change=change)
        (whole / "model.safetensors").replace(half / "model.safetensors")
        wait_for(lambda results=change: len(user.query("scores", "--all", "--metric", "acc")) == results)
        assert count_right_responses(user, half) == 40
    driver.send_signal(signal.SIGINT)
    driver.communicate(timeout=60)


def test_questions_and_datasets_come_from_a_bucket_and_results_go_to_one(user, model, mirror, bucket):
    shutil.copytree(mirror, bucket.folder / "data")
    (unused := bucket.folder / "data" / "other" / "default").mkdir(parents=True)
    (unused / "test.jsonl").write_text("{}\n")
    (quiz := bucket.folder / "quiz.csv").write_text("question,answer\nWhat is 1 + 1?,2\n")
    on_disk = user.run("-c", model, *CHOOSE, "-t", quiz, *scripted())
    user.data = ["--include-path", DEFINITIONS, "--data-dir", f"{bucket.address}/data"]
    sweep = ("-c", model, *CHOOSE, "-t", f"{bucket.address}/quiz.csv", *scripted())
    assert user.run(*sweep)["scores"] == on_disk["scores"]
    assert "data/other/default/test.jsonl" not in bucket.fetched
    quiz.write_text("question,answer\nWhat is 1 + 2?,3\n")
    (split := bucket.folder / "data/tests/sums/default/test.jsonl").write_text(
        '{"a": 90, "b": 1}\n' + split.read_text()
    )
    assert user.run(*sweep)["requests"]["computed"] == 1 + 4

    assert f"wrote {bucket.address}/out/a.json" in user.call("export", "-o", f"{bucket.address}/out/a.json").stderr
    assert json.loads((bucket.folder / "out" / "a.json").read_text()) == user.query("export")
    user.call("export", "--format", "lm-eval", "-o", f"{bucket.address}/harness")
    assert list(bucket.folder.glob("harness/*/results_*.json"))
    assert f"wrote {bucket.address}/r.html (" in user.call("report", "-o", f"{bucket.address}/r.html").stderr
    assert "quiz" in (bucket.folder / "r.html").read_text() and not (user.folder / "s3:").exists()


def test_what_cannot_be_in_a_bucket_is_refused_and_makes_no_folder(user, model, bucket):
    (shards := bucket.folder / "fsdp" / "step_1").mkdir(parents=True)
    (shards / "__0_0.distcp").write_bytes(b"shard")
    there, run = f"{bucket.address}/x", ("run", *user.data, "-t", "choose")
    for arguments, reason in (
        ((*run, "-c", model, "--store", there), "its database needs locks"),
        (("scores", "--store", there), "its database needs locks"),
        ((*run, "-c", model, "--stage", there), f"--stage must be on a disk, and {there} is not"),
        ((*run, "-c", model, "--log-to", f"tensorboard:{there}"), "which a bucket does not allow"),
        ((*run, "-c", model, "-t", f"{there}.yaml"), "a task's definition must be on a disk"),
        ((*run, "-c", model, "-t", f"inspect:{there}.py@mine"), "a task's definition must be on a disk"),
        ((*run, "-c", model, "-t", f"{there}.csv"), f"the file {there}.csv does not exist"),
        ((*run, "-c", model, "--data-dir", there), f"--data-dir {there} is not a folder"),
        ((*run, "-c", f"{bucket.address}/fsdp", "--convert", "cp {src} {dst}"), "--convert reads only from a disk"),
        (("run", f"{there}.yaml"), "a sweep file must be on a disk"),
        (("tasks", "--include-path", there), "--include-path must be on a disk"),
        (("import", there), "must be on a disk"),
    ):
        assert reason in user.call(*arguments, status=2).stderr
    assert not (user.folder / "s3:").exists()


@pytest.mark.slow
@pytest.mark.ray
def test_node_fetches_with_the_drivers_credentials_which_are_not_stored(user, model, bucket):
    checkpoints = tiny.training_run(model, bucket.folder / "run", (1, 2))
    node = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": "", "EVALSWEEP_CACHE": str(user.folder / "node")}
    with ray_cluster.running(node) as cluster:
        cluster.add_node(1)
        user.env |= cluster.secrets
        user.run("-c", f"{bucket.address}/run", *CHOOSE, "--ray", cluster.address, *scripted())
        written = [*user.store.rglob("*"), *Path(cluster.env["RAY_TMPDIR"]).rglob("*"), *user.folder.glob("node/**/*")]
        assert not any(buckets.SECRET.encode() in file.read_bytes() for file in written if file.is_file())
    assert count_right_responses(user, *checkpoints) == 80
    weights = (model / "model.safetensors").read_bytes()[:-4]
    for cache, count in (("node", 2), ("cache", 0)):
        assert sum(file.read_bytes()[:-4] == weights for file in user.folder.glob(f"{cache}/**/*.safetensors")) == count
