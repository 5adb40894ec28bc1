"""Tests `doctor` and `gc`."""

import json
import sqlite3

import pytest

from evalsweep.orchestrator import InputError, versions
from evalsweep.orchestrator.store.database import Database
from evalsweep.workers import devices
from support import tiny
from support.user import unpack_results


def copied(returning, model):
    """Gives a second name the results of math@20, groups included."""
    tiny.copy(model, returning.folder / "shipped")
    returning.run("-c", "shipped", "-t", "choose,exam", "--engine", "hf")


@pytest.mark.slow
@pytest.mark.ray
def test_doctor_checks_the_machine_and_finds_a_damaged_file(returning, engine):
    unpack_results(returning.store)
    file = next(returning.store.glob("results/*/*.parquet"))
    file.write_bytes(file.read_bytes()[:100])
    checks = {row["check"]: row for row in json.loads(returning.call("doctor", "--format", "json", status=1).stdout)}
    assert list(checks) == [
        "versions",
        "SQLite",
        "GPUs",
        "vLLM",
        "Ray",
        "shared memory",
        "filesystem",
        "database",
        "files",
    ]
    assert [name for name, row in checks.items() if row["state"] == "failed"] == ["files"]
    assert file.name in checks["files"]["detail"]
    assert "1 node(s)" in checks["Ray"]["detail"] and f"takes {engine}" in checks["Ray"]["detail"]


def test_library_outside_its_tested_range_is_named_with_the_command_that_mends_it(monkeypatch):
    assert versions.untested() == []
    installed = devices.version
    monkeypatch.setattr(devices, "version", lambda name: {"vllm": "0.99.0"}.get(name) or installed(name))
    assert versions.untested() == ['vllm 0.99.0 is outside the tested range: run `pip install "vllm>=0.32,<0.36"`.']


def test_old_sqlite_is_refused_before_a_store_is_touched(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))
    with pytest.raises(InputError, match=r"SQLite 3\.31\.1, and a store needs 3\.32"):
        Database(tmp_path / "store", create=True)
    assert not (tmp_path / "store").exists()


def overwrite(start):
    def damage(file):
        content = file.read_bytes()
        file.write_bytes(content[:start] + b"\xff" * (len(content) - start))

    return damage


@pytest.mark.parametrize(
    "damage", [lambda file: file.unlink(), overwrite(0), overwrite(40_960)], ids=["gone", "all", "end"]
)
def test_rebuild_restores_every_result_from_the_files(returning, model, damage):
    copied(returning, model)
    before = returning.query("scores", "--all"), returning.query("samples", "-t", "choose")
    damage(returning.store / "results.db")
    assert returning.query("doctor", "--rebuild")[0]["detail"] == "17 result(s) restored"
    assert (returning.query("scores", "--all"), returning.query("samples", "-t", "choose")) == before
    assert returning.query("doctor", "--rebuild")[0]["detail"] == "0 result(s) restored"
    assert returning.query("status")[0]["state"] == "rebuilt"


def test_gc_shows_first_and_frees_only_what_can_be_made_again(returning, finished):
    (returning.store / "shards" / "ab").mkdir(exist_ok=True)
    (returning.store / "shards" / "ab" / ".0123.draft").write_text("left by a kill")
    before, samples = sorted(returning.store.glob("*/*/*")), returning.query("samples")
    shown = returning.call("gc")
    assert "that no result refers to" in shown.stdout and "Add --yes" in shown.stderr
    assert sorted(returning.store.glob("*/*/*")) == before
    assert [row["kind"] for row in returning.query("gc", "--yes")] == ["shards", "drafts"]
    assert returning.query("gc") == []
    assert returning.query("samples") == samples
    assert returning.run(*finished[0])["scores"] == finished[1]["scores"]


def test_gc_deletes_named_results_for_good_and_spares_their_copies(returning, model):
    copied(returning, model)
    kept = [row for row in returning.query("scores") if row["step"] != 20]
    samples = returning.query("samples", "-m", "shipped")
    assert "no result matches" in returning.call("gc", "-m", "maths", "--yes", status=2).stderr
    named = [row["name"] for row in returning.query("gc", "-c", "math@20", "--yes") if row["kind"] == "result"]
    assert len(named) == 6 and "math@20 on choose" in named
    assert returning.query("scores", "--all") == kept
    (returning.store / "results.db").unlink()
    returning.call("doctor", "--rebuild")
    assert (returning.query("scores", "--all"), returning.query("samples", "-m", "shipped")) == (kept, samples)
    returning.call("gc", "-m", "*", "--yes")
    assert list(returning.store.glob("*/*/*")) == []
