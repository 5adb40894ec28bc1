"""A finished checkpoint's files lie in one pack, and all that reads, restores or deletes them finds them there."""

import json

import pytest

from evalsweep.orchestrator.store import packs
from support.user import User


def loose_files(folder, count):
    files = [folder / f"{number}.json" for number in range(count)]
    for file in files:
        file.write_text(file.name * 10)
    return files


def content(file):
    with packs.open_file(file) as stream:
        return stream.read().decode()


def test_few_files_stay_loose_and_more_are_read_from_their_pack(tmp_path):
    packs.add(tmp_path, loose_files(tmp_path, 3))
    assert not list(tmp_path.glob("*.zip"))
    packs.add(tmp_path, files := loose_files(tmp_path, 4))
    assert [path.suffix for path in tmp_path.iterdir()] == [".zip"]
    assert [content(file) for file in files] == [file.name * 10 for file in files]


def test_file_that_a_kill_left_in_two_packs_and_loose_is_removed_from_all(tmp_path):
    for _ in range(2):
        packs.add(tmp_path, loose_files(tmp_path, 4))
    first, *others = loose_files(tmp_path, 4)
    packs.remove([first])
    assert not packs.exists(first)
    with pytest.raises(FileNotFoundError):
        content(first)
    assert set(packs.packed([tmp_path])) == set(others)
    packs.remove(others)
    assert not list(tmp_path.iterdir())


def test_checkpoint_has_one_file_from_which_the_database_is_rebuilt(returning, finished):
    assert [path.suffix for path in returning.store.glob("results/*/*")] == [".zip"] * 2
    samples = returning.query("samples", "-t", "write")
    for file in returning.store.glob("results.db*"):
        file.unlink()
    assert "12 result(s) restored" in returning.query("doctor", "--rebuild")[0]["detail"]
    assert returning.query("scores") == finished[1]["scores"]
    assert returning.query("samples", "-t", "write") == samples


def test_damaged_pack_is_named_by_a_rebuild_and_costs_no_other_checkpoint(returning):
    pack = next(returning.store.glob("results/*/*.zip"))
    pack.write_bytes(pack.read_bytes()[:-30])
    for file in returning.store.glob("results.db*"):
        file.unlink()
    rebuilt = json.loads(returning.call("doctor", "--rebuild", "--format", "json", status=1).stdout)[0]
    assert "6 result(s) restored" in rebuilt["detail"] and pack.name in rebuilt["detail"]


def test_merged_store_is_packed_too(finished, tmp_path):
    user = User(tmp_path, None)
    user.call("import", finished[2].store)
    assert [path.suffix for path in user.store.glob("results/*/*")] == [".zip"] * 2
    assert user.query("samples", "-t", "write") == finished[2].query("samples", "-t", "write")
