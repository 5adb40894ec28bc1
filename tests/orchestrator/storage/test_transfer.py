"""What a node fetches is whole and of one version, and its cache stays within its bound."""

import dataclasses
import hashlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from evalsweep.tasks.errors import InputError
from evalsweep.workers.checkpoint import files
from evalsweep.workers.checkpoint.files import File
from evalsweep.workers.checkpoint.hashing import hash_checkpoint, release_fetched
from evalsweep.workers.messages import Hash
from evalsweep.workers.storage import cache, client, credentials, transfer
from support import buckets

CONTENT = random.Random(0).randbytes(10_000)


@pytest.fixture(autouse=True)
def small_ranges(monkeypatch):
    monkeypatch.setattr(transfer, "RANGE_BYTES", 1000)
    monkeypatch.setattr(transfer, "PAUSES", (0, 0))
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)


def put(bucket, name, content=CONTENT):
    (bucket.folder / name).write_bytes(content)
    return client.describe(f"{bucket.address}/{name}")


def once(change):
    """Changes the object's second range, the first time that it is sent."""
    waiting = [CONTENT[1000:2000]]
    return lambda _, content: change(waiting.pop()) if content in waiting else content


def test_range_that_is_cut_short_is_fetched_again_alone(bucket):
    bucket.tamper = once(lambda content: content[:300])
    entry = transfer.fetch(put(bucket, "weights"))
    assert (entry.path.read_bytes(), entry.sha256) == (CONTENT, hashlib.sha256(CONTENT).hexdigest())
    assert bucket.fetched["weights"] == 11_000


def test_damaged_transfer_is_repeated(bucket):
    bucket.tamper = once(lambda content: content[::-1])
    assert transfer.fetch(put(bucket, "weights")).path.read_bytes() == CONTENT


def test_object_whose_etag_only_looks_like_an_md5_is_taken_when_two_transfers_agree(bucket):
    encrypted = dataclasses.replace(put(bucket, "weights"), md5="0" * 32)
    assert transfer.fetch(encrypted).path.read_bytes() == CONTENT
    assert bucket.fetched["weights"] == 20_000


def test_transfer_that_always_breaks_leaves_nothing(bucket):
    bucket.tamper = lambda _, content: content[:300]
    with pytest.raises(InputError, match="weights could not be fetched"):
        transfer.fetch(wanted := put(bucket, "weights"))
    assert not File.of_object(wanted).is_here() and not list(cache.folder().rglob("draft"))


@pytest.mark.parametrize("replacement", [CONTENT[::-1], b"short"], ids=["as long", "shorter"])
def test_object_that_is_replaced_meanwhile_is_not_taken_for_the_version_that_was_listed(bucket, replacement):
    listed = dataclasses.replace(put(bucket, "weights"), md5=None)  # As for one that was uploaded in parts.
    put(bucket, "weights", replacement)
    with pytest.raises(InputError, match="was replaced after it was found"):
        transfer.fetch(listed)
    assert not File.of_object(listed).is_here()


def test_workers_of_one_node_share_a_transfer(bucket):
    with ThreadPoolExecutor(4) as workers:
        assert len(set(workers.map(transfer.fetch, [put(bucket, "weights")] * 4))) == 1
    assert bucket.fetched["weights"] == 10_000


def test_copy_that_has_changed_on_disk_is_refused_after_a_load_and_then_fetched_again(bucket):
    named = {"weights": File.of_object(put(bucket, "weights"))}
    digests = {"weights": files.digest_file(named["weights"])}
    named["weights"].locate().write_bytes(b"other")
    with pytest.raises(InputError, match="is not the one that was hashed"):
        files.check_unchanged(named, digests)
    assert named["weights"].read_bytes() == CONTENT


def test_cache_gives_up_the_least_recently_used_but_nothing_that_an_engine_has(bucket, monkeypatch, tmp_path):
    monkeypatch.setenv("EVALSWEEP_CACHE_SIZE", "30kB")
    loaded, old, used, new = four = [File.of_object(put(bucket, name)) for name in "abcd"]
    files.link({"weights": loaded}, tmp_path / "links")
    for file in (used, old, used, new):
        file.locate()
    assert [file.is_here() for file in four] == [True, False, True, True]


def test_checkpoints_that_are_fetched_ahead_stay_until_their_turn_however_small_the_cache(bucket, monkeypatch):
    monkeypatch.setenv("EVALSWEEP_CACHE_SIZE", "0")
    three = [File.of_object(put(bucket, name)) for name in "abc"]
    for file in three:
        hash_checkpoint(Hash(0, 0, {"weights": file}, (), None, ""), lambda _: None)
    assert [file.is_here() for file in three] == [False, True, True]
    release_fetched()
    assert not any(file.is_here() for file in three)


def test_keys_of_the_drivers_profile_serve_a_node_that_has_none(bucket, monkeypatch, tmp_path):
    (file := tmp_path / "aws-credentials").write_text(
        f"[lab]\naws_access_key_id = {buckets.KEY}\naws_secret_access_key = {buckets.SECRET}\n"
    )
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with monkeypatch.context() as driver:
        driver.setenv("AWS_PROFILE", "lab")
        settings = credentials.gather("s3")
    file.unlink()
    client.use("s3", settings)
    try:
        assert put(bucket, "weights").size == 10_000
    finally:
        client.use("s3", {})
