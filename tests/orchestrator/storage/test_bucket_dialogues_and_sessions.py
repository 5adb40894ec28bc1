"""Dialogues read their data, their judge and its files from a bucket, and a session takes a checkpoint from one."""

import shutil

import pytest

from evalsweep import Session, Sweep
from support import tiny
from support.talks import write_rows
from support.user import DEFINITIONS, count_right_responses, scripted, values

SUMS = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample, hf_dataset
from inspect_ai.scorer import includes


@task
def sums():
    def sample(row):
        return Sample(input=f"{row['a']} + {row['b']} =", target=str(row["a"] + row["b"]))

    return Task(hf_dataset("tests/sums", split="test", sample_fields=sample), scorer=includes())
"""


@pytest.mark.slow
def test_inspect_task_reads_its_dataset_from_a_bucket(user, model, mirror, bucket):
    shutil.copytree(mirror, bucket.folder / "data")
    (file := user.folder / "sums.py").write_text(SUMS)
    sweep = ("-c", model, "-t", f"inspect:{file}", "--limit", 3, *scripted())
    on_disk = user.run(*sweep)
    assert on_disk["requests"]["computed"] == 3
    user.data = ["--data-dir", f"{bucket.address}/data"]
    from_bucket = user.run(*sweep)
    assert from_bucket["scores"] == on_disk["scores"] and from_bucket["requests"]["computed"] == 0


def test_judge_and_all_that_it_is_given_come_from_a_bucket_as_from_a_disk(talks, user, bucket):
    write_rows(user.folder / "theirs.jsonl", [{"id": n, "choices": [{"turns": ["poor", "poor"]}]} for n in range(3)])
    write_rows(user.folder / "right.jsonl", [{"id": n, "reference": ["the truth", "the truth"]} for n in range(6)])
    (user.folder / "rubric.txt").write_text("Short answers are best.")
    shutil.copytree(user.folder, bucket.folder, dirs_exist_ok=True)

    def sweep(place, baseline):
        files = {"--baseline": baseline, "--references": "right.jsonl", "--rubric": "rubric.txt"}
        flags = [word for flag, name in files.items() for word in (flag, f"{place}/{name}")]
        return talks.run(*flags, checkpoint=f"{place}/run/step_1", task=f"{place}/talk.jsonl", judge=f"{place}/judge")

    for baseline in ("theirs.jsonl", "other-judge"):
        from_bucket, from_disk = sweep(bucket.address, baseline), sweep(".", baseline)
        assert from_bucket["requests"]["computed"] > 0 == from_disk["requests"]["computed"]
        assert values(from_bucket["scores"], "variant") == values(from_disk["scores"], "variant")
    prompt = talks.computed("judge")[0]["prompt"]
    assert all(text in prompt for text in ("poor", "the truth", "Short answers are best."))
    missing = f"{bucket.address}/none.jsonl"
    assert f"the file {missing} does not exist" in talks.refused("--references", missing)


def test_session_takes_a_checkpoint_from_a_bucket(user, model, mirror, bucket, monkeypatch):
    monkeypatch.chdir(user.folder)
    for name in ("PYTHONPATH", "TEST_OWNER"):
        monkeypatch.setenv(name, user.env[name])
    checkpoints = tiny.training_run(model, bucket.folder / "run", (1, 2))
    sweep = Sweep(tasks=["choose"], engine="scripted", include_path=DEFINITIONS, data_dir=mirror)
    with Session(sweep, user.store) as session:
        future = session.submit(f"{bucket.address}/run/step_2")
    assert (future.result().status, future.result().step) == ("complete", 2)
    assert count_right_responses(user, checkpoints[1]) == 200
