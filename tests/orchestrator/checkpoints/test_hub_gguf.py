"""GGUF files on the hub come by name."""

import shutil

import pytest

from evalsweep.orchestrator.checkpoints import hub_gguf
from evalsweep.orchestrator.checkpoints.discovery import NothingThere, discover
from evalsweep.orchestrator.sweep.spec import checkpoint_entry
from support import exports, hub

SPLIT = "big/smol-F16-00001-of-00002.gguf"
FILES = ["smol-Q4_K_M.gguf", "smol-Q8_0.gguf", SPLIT, "big/smol-F16-00002-of-00002.gguf", "mmproj-F16.gguf"]


@pytest.fixture
def listed(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub_gguf, "list_files", lambda *_: hub_gguf.Listing("c" * 40, FILES))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("org/smol:q4_k_m", {"org/smol@Q4_K_M": "org/smol@main:smol-Q4_K_M.gguf"}),
        ("org/smol/smol-Q8_0.gguf", {"org/smol@Q8_0": "org/smol@main:smol-Q8_0.gguf"}),
        ("org/smol@v2/big/*.gguf", {"org/smol@v2-F16": f"org/smol@v2:{SPLIT}"}),
        ("org/smol@step500:F*", {"org/smol-F16@500": f"org/smol@step500:{SPLIT}"}),
    ],
)
def test_file_is_named_by_its_precision_or_its_path(listed, name, expected):
    assert {found.label: found.path for found in discover(checkpoint_entry(path=name))} == expected


def test_unknown_precision_gets_those_that_there_are(listed):
    with pytest.raises(NothingThere, match="It has F16, Q4_K_M, Q8_0"):
        discover(checkpoint_entry(path="org/smol:Q5_0"))


def test_mistyped_path_is_not_looked_for_on_the_hub(listed, tmp_path):
    (tmp_path / "quants").mkdir()
    with pytest.raises(NothingThere, match="does not exist"):
        discover(checkpoint_entry(path="quants/typo/smol-Q8_0.gguf"))


@pytest.mark.engines
def test_file_on_the_hub_is_the_same_checkpoint_as_its_copy_and_a_dry_run_downloads_none(user, model):
    if not shutil.which("llama-server"):
        pytest.skip("needs llama.cpp's programs on the PATH")
    (main := user.folder / "hub" / "main").mkdir(parents=True)
    file = exports.write_gguf(model, main / "tiny-F32.gguf", "gpt-2")
    user.env["EVALSWEEP_CACHE"] = str(user.folder / "cache")
    sweep = ("-c", "tests/trained:F32", "-t", "choose", "--limit", 2)
    with hub.serving(user, [main]):
        assert "Name one as tests/trained:F32" in user.refused("-c", "tests/trained", "-t", "choose")
        assert user.run(*sweep, "--dry-run")["requests"]["total"] == 8
        assert not list(user.folder.glob("hf/**/*.gguf"))
        outcome = user.run(*sweep)
    assert {(row["model"], row["checkpoint"]) for row in outcome["scores"]} == {("tests/trained", "F32")}
    assert user.run(*sweep)["scores"] == outcome["scores"]
    assert user.run("-c", file, *sweep[2:])["requests"]["reused"] == 8
