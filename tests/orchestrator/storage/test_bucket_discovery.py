"""A run in a bucket is found, named and fingerprinted as the same folder on disk is."""

import json
import sys

import pytest

from evalsweep.orchestrator.checkpoints.discovery import NothingThere, discover, with_saved_step
from evalsweep.orchestrator.checkpoints.layout import find_layout, fingerprint
from evalsweep.orchestrator.sweep.spec import checkpoint_entry
from evalsweep.tasks.errors import InputError
from evalsweep.workers.checkpoint.files import digest_file
from support import buckets

MODEL = {"config.json": "{}", "model.safetensors": "weights", "tokenizer.json": "{}", "optimizer.pt": "state"}
WEIGHTS = {"config.json": "{}", "model.safetensors": "weights"}
EMPTY_TENSORS = "\2\0\0\0\0\0\0\0{}"
ADAPTER = {
    "adapter_config.json": '{"base_model_name_or_path": "models/base"}',
    "adapter_model.safetensors": EMPTY_TENSORS,
}
TREE = {
    "runs/math/checkpoint-20": MODEL,
    "runs/math/checkpoint-100": MODEL | {"additional_chat_templates/tools.jinja": "{{ tools }}"},
    "runs/math/checkpoint-100-ema": MODEL,
    "runs/math/tmp-checkpoint-200": MODEL,
    "runs/math/final": MODEL | {"trainer_state.json": '{"global_step": 150}'},
    "runs/epochs/epoch_1": MODEL | {"trainer_state.json": '{"global_step": 7}'},
    "runs/epochs/epoch_2": MODEL | {"trainer_state.json": '{"global_step": 14}'},
    "verl/global_step_5/actor/huggingface": MODEL,
    "verl/global_step_5/critic/huggingface": MODEL,
    "runs/a b+c": {"tokenizer.json": '{"of": "the run"}'},
    "runs/a b+c/step_1": WEIGHTS,
    "runs/lora/checkpoint-3": ADAPTER,
    "runs/fsdp/step_9": {"__0_0.distcp": "shard"},
    "models/base": MODEL,
    "quants": {"smol-Q8_0.gguf": "a", "smol-F16-00001-of-00002.gguf": "b", "smol-F16-00002-of-00002.gguf": "c"},
}


def write(root, tree):
    for folder, files in tree.items():
        for name, content in files.items():
            (root / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (root / folder / name).write_text(content)


def described(root, path):
    rows = []
    for found in map(with_saved_step, discover(checkpoint_entry(path=f"{root}/{path}"))):
        layout = None if found.distributed_format else find_layout(found, None, trust_remote_code=False)
        digests = layout and fingerprint({name: digest_file(file) for name, file in layout.files.items()})
        row = found.model, found.name, found.step, found.path, found.origin, found.kind, digests
        rows.append(json.dumps([*row, layout and layout.notices]).replace(str(root), ""))
    return rows


@pytest.mark.parametrize(
    ("path", "count"),
    [
        ("", 13),
        ("runs/math/", 4),
        ("runs/math/checkpoint-20", 1),
        ("runs/*/checkpoint-[12]*", 3),
        ("**/huggingface", 2),
        ("runs/lora", 1),
        ("quants/*.gguf", 2),
        ("quants/smol-F16-00002-of-00002.gguf", 1),
    ],
)
def test_checkpoints_in_a_bucket_have_the_names_and_fingerprints_of_those_on_disk(bucket, path, count):
    write(bucket.folder, TREE)
    assert len(on_disk := described(bucket.folder, path)) == count
    assert described(bucket.address, path) == on_disk
    assert not any(name.endswith(".pt") for name in bucket.fetched)


def test_google_cloud_storage_gives_the_same_checkpoints(bucket, monkeypatch):
    from fsspec.config import conf

    write(bucket.folder, TREE)
    with buckets.listening(buckets.GoogleStandIn, root=bucket.folder.parent) as server:
        # Without a token, gcsfs would look for Google's metadata server.
        monkeypatch.setitem(conf, "gcs", {"token": "anon"})
        monkeypatch.setenv("NO_GCE_CHECK", "true")
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{server.server_port}")
        assert described(f"gs://{bucket.folder.name}", "runs") == described(bucket.folder, "runs")
        with pytest.raises(InputError, match="the bucket gs://absent does not exist"):
            described("gs://absent", "runs")


def refusal(path):
    with pytest.raises(InputError) as caught:
        discover(checkpoint_entry(path=path))
    assert caught.value.remedy and buckets.SECRET not in str(caught.value)
    return caught.value


def test_watch_waits_for_a_missing_folder_but_not_for_a_missing_bucket(bucket):
    assert isinstance(refusal(f"{bucket.address}/run"), NothingThere)
    missing = refusal("s3://absent/run")
    assert missing.cause == "the bucket s3://absent does not exist." and not isinstance(missing, NothingThere)


def test_wrong_and_missing_credentials_get_a_remedy(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped-secret")
    assert "Check the credentials" in refusal(f"{bucket.address}/run").remedy
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert refusal(f"{bucket.address}/run").cause == f"there are no credentials for {bucket.address}."


def test_missing_extra_is_named(bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    assert "evalsweep[s3]" in refusal(f"{bucket.address}/run").remedy


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("s3://", "names no bucket"),
        ("s3://runs-*/math", "names no bucket"),
        ("az://container/run", "az:// addresses are not supported"),
        (f"s3://key:{buckets.SECRET}@bucket/run", "holds credentials"),
    ],
)
def test_faulty_address_is_refused(path, cause):
    assert cause in refusal(path).cause
