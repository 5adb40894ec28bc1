"""Datasets and models come from the hub, or from its cache."""

import hashlib

import pytest

from evalsweep.workers.checkpoint.files import File, digest_file
from support import hub, tiny
from support.user import DEFINITIONS, count_right_responses


@pytest.mark.slow
def test_after_prepare_a_run_on_hub_revisions_and_a_hub_dataset_needs_no_network(user, model):
    revisions = [
        tiny.copy(model, user.folder / "hub" / name, change=n)
        for n, name in enumerate(("main", "step9", "step10", "step100"))
    ]
    user.data = ["--include-path", DEFINITIONS]
    arguments = ("-c", "tests/trained@step*", "--last", 2, "-t", "choose", "--engine", "scripted")
    with hub.serving(user, revisions):
        assert "prepared: 24 requests" in user.call("prepare", *user.data, *arguments).stderr
    assert user.query("status") == []
    result = user.call("run", *user.data, *arguments)
    assert "preparing" not in result.stderr
    assert "notice: the revisions of tests/trained could not be listed" in result.stderr
    assert "Only the 2 that were fetched before are used." in result.stderr
    assert [row["step"] for row in user.query("scores", "-m", "tests/trained", "--metric", "acc")] == [10, 100]
    assert count_right_responses(user, *revisions) == 24


def test_hub_that_fails_to_list_a_model_is_named_as_the_cause(user, model):
    with hub.serving(user, [tiny.copy(model, user.folder / "hub" / "main")]) as server:
        server.listing_status = 500
        assert "the files of tests/trained@main could not be listed" in user.refused(
            "-c", "tests/trained", "-t", "choose"
        )
        assert "HF_HUB_OFFLINE=1" in user.refused("-c", "tests/trained@m*", "-t", "choose")


@pytest.mark.slow
def test_gated_and_unreachable_datasets_get_a_remedy(returning, model):
    before = returning.query("scores")
    (returning.folder / "secret.yaml").write_text(
        f"include: {DEFINITIONS / 'choose.yaml'}\ntask: secret\ndataset_path: tests/gated\n"
    )
    with hub.serving(returning):
        gated = returning.refused("-c", model, "-t", "choose,secret.yaml")
        assert "the model tests/gated is gated" in returning.refused("-c", "tests/gated", "-t", "choose")
    assert "secret: the dataset tests/gated is gated" in gated and "HF_TOKEN" in gated
    unreachable = returning.refused("-c", model, "-t", "secret.yaml")
    assert "the dataset tests/gated could not be fetched" in unreachable and "--data-dir" in unreachable
    assert returning.query("scores") == before


@pytest.mark.slow
def test_hub_model_is_the_same_checkpoint_as_its_files_on_disk(user, smollm):
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    sweep = user.write_sweep(checkpoints=[repo, {"path": smollm, "model": "local"}], tasks=["choose"], limit=2)
    outcome = user.run(sweep, "--engine", "scripted")
    assert (outcome["requests"]["computed"], outcome["requests"]["reused"]) == (8, 8)
    assert {(row["model"], row["checkpoint"]) for row in user.query("scores", "-c", repo)} == {(repo, "main")}
    user.env["HF_HUB_OFFLINE"] = "1"
    assert user.run(sweep, "--engine", "scripted")["scores"] == outcome["scores"]


@pytest.mark.parametrize("through_xet", [False, True])
def test_large_file_in_the_hubs_cache_is_known_by_the_name_that_its_repository_gives_it(tmp_path, through_xet):
    blob, snapshot = (
        tmp_path / "models--a--b" / name for name in (f"blobs/{'a' * 64}", "snapshots/c/model.safetensors")
    )
    content = tmp_path / "blobs" / "ff" / ("f" * 64) if through_xet else blob
    for path in (blob, snapshot, content):
        path.parent.mkdir(parents=True, exist_ok=True)
    content.write_bytes(bytes(11 << 20))
    if through_xet:
        blob.symlink_to(content)
    snapshot.symlink_to(f"../../blobs/{blob.name}")
    assert digest_file(File(str(snapshot))).sha256 == blob.name


def test_file_in_any_other_folder_of_blobs_is_hashed(tmp_path):
    (path := tmp_path / "blobs" / ("a" * 64)).parent.mkdir()
    path.write_bytes(content := bytes(11 << 20))
    assert digest_file(File(str(path))).sha256 == hashlib.sha256(content).hexdigest()
