"""The other nodes of a real Ray cluster prepare and score tasks, with this machine's results."""

import contextlib
import json
import shutil

import pytest

from evalsweep.orchestrator.store import records
from support import ray_cluster, tiny
from support.user import User, finish, scripted, values, wait_for

pytestmark = [pytest.mark.ray, pytest.mark.slow]

SUBJECTS = ("mmlu_anatomy", "mmlu_astronomy", "mmlu_virology")
BLOCKER = """
import pathlib, time
def wait(name):
    pathlib.Path({folder!r}, name + ".reached").touch()
    while pathlib.Path({folder!r}, name).exists():
        time.sleep(0.05)
def text(doc):
    wait("preparing")
    return doc["question"]
def score(doc, results):
    wait("scoring")
    return {{"acc": 1}}
"""


@pytest.fixture
def user(tmp_path):
    """The first task of this user's sweep holds their machine's one core for as long as its gates exist."""
    for subject in SUBJECTS:
        (folder := tmp_path / "data" / "cais" / "mmlu" / subject.removeprefix("mmlu_")).mkdir(parents=True)
        for split in ("dev", "test"):
            rows = ({"question": f"{subject} {split} {n}?", "choices": list("wxyz"), "answer": n % 4} for n in range(9))
            (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shutil.copy(folder / "test.jsonl", tmp_path)
    (tmp_path / "blocker.py").write_text(BLOCKER.format(folder=str(tmp_path)))
    (tmp_path / "blocker.yaml").write_text(
        "task: blocker\ndataset_path: json\ndataset_kwargs: {data_files: {test: test.jsonl}}\ntest_split: test\n"
        "output_type: generate_until\ndoc_to_text: !function blocker.text\ndoc_to_target: question\n"
        "generation_kwargs: {max_gen_toks: 4}\nprocess_results: !function blocker.score\n"
        "metric_list: [{metric: acc}]\n"
    )
    tiny.build_model(tmp_path / "model", max_position_embeddings=2048)
    user = User(tmp_path, tmp_path / "data")
    user.env["SLURM_CPUS_ON_NODE"] = "1"
    user.sweep = ("-c", "model", "-t", ",".join(["blocker.yaml", *SUBJECTS]), "--fewshot", 2, *scripted(delay=0.01))
    yield user
    for process in user.processes():
        with contextlib.suppress(Exception):
            process.kill()


def test_tasks_are_prepared_and_scored_elsewhere_while_this_machine_is_busy(user):
    expected = user.run(*user.sweep, "--store", "alone")["scores"]
    for gate in ("preparing", "scoring"):
        (user.folder / gate).touch()
    with ray_cluster.running() as cluster:
        cluster.add_node(1)
        user.env |= cluster.secrets
        driver = user.launch(*user.sweep, "--ray", cluster.address)
        wait_for(lambda: len(list(user.store.glob("shards/*/*.parquet"))) == len(SUBJECTS))
        (user.folder / "preparing").unlink()
        wait_for(lambda: len(records.names(user.store)) == len(SUBJECTS))
        (user.folder / "scoring").unlink()
        outcome = finish(driver)
    assert values(outcome["scores"], "stderr", "task_hash", "variant") == values(
        expected, "stderr", "task_hash", "variant"
    )
    assert user.query("samples", "-t", "mmlu_*") == user.query("samples", "-t", "mmlu_*", "--store", "alone")

    # What was prepared elsewhere is remembered by this machine's files.
    assert "preparing mmlu" not in user.call("run", *user.data, *user.sweep, "--dry-run").stderr
    edited = user.folder / "data" / "cais" / "mmlu" / "anatomy" / "test.jsonl"
    edited.write_text(edited.read_text().replace("test 3?", "test three?"))
    assert user.run(*user.sweep, "--dry-run")["requests"]["pending"] == 4


def test_node_with_another_version_of_a_library_is_not_asked(user, tmp_path):
    (newer := tmp_path / "libraries" / "lm_eval-9.0.dist-info").mkdir(parents=True)
    (newer / "METADATA").write_text("Name: lm_eval\nVersion: 9.0\n")
    (user.folder / "preparing").touch()
    with ray_cluster.running(python_path=[newer.parent]) as cluster:
        cluster.add_node(1)
        user.env |= cluster.secrets
        driver = user.launch(*user.sweep, "--ray", cluster.address)
        wait_for(lambda: "has another lm_eval than this machine" in driver.errors.read_text())
        assert not list(user.store.glob("shards/*/*.parquet"))
        (user.folder / "preparing").unlink()
        assert finish(driver)["status"] == "complete"
