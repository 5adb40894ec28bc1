"""A sweep from a real S3 server on loopback, beside the same sweep from disk."""

import os
import shutil
import sys
import time

from against_lm_eval import DATA
from timing import EVALSWEEP, ROOT, timed

sys.path.append(str(ROOT / "tests"))
from support import buckets, tiny

CHECKPOINTS = 8
TARGET = 1.2


def sweep(folder):
    """Each side is a whole process on an empty store, and the cache is empty. The server shares the machine's cores."""
    from huggingface_hub import snapshot_download

    if not buckets.find_rclone():
        print("skipped: it needs rclone on the PATH, as the S3 server")
        return
    wanted = {"allow_patterns": ["*.json", "*.txt", "*.safetensors"], "ignore_patterns": ["*/*"]}
    model, run = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", **wanted), folder / "s3" / "bucket" / "run"
    for step in range(1, CHECKPOINTS + 1):
        tiny.copy(model, run / f"step_{step}", change=step)
    os.sync()
    flags = ("-t", "arc_easy", "--limit", 100, "--data-dir", DATA, "--engine", "hf", "--engine-arg", "dtype=float32")
    with buckets.serving(folder / "s3", "--dir-cache-time", "24h") as port:
        # It holds three of the eight, so that making room is timed too.
        os.environ.update(buckets.environment(port, folder), EVALSWEEP_CACHE_SIZE="850MB")
        download = _time_download()

        def evaluate(source, store):
            return timed([EVALSWEEP, "run", "-c", source, *flags, "--store", store, "--json"], folder)

        disk, bucket = evaluate(run, "of-disk"), evaluate("s3://bucket/run", "of-bucket")
        again = evaluate("s3://bucket/run", "of-bucket")
    scores = [
        {(row["fingerprint"], row["metric"], row["value"]) for row in side.outcome["scores"]} for side in (disk, bucket)
    ]
    if scores[0] != scores[1]:
        sys.exit("The two sweeps have different fingerprints or scores.")
    print(
        f"{CHECKPOINTS} checkpoints: {bucket.seconds:.0f} s from S3 and {disk.seconds:.0f} s from disk, "
        f"{bucket.seconds / disk.seconds:.2f} times (target: at most {TARGET}). A download takes {download:.1f} s "
        f"and an evaluation {disk.outcome['seconds']['computing'] / CHECKPOINTS:.1f} s. "
        f"A rerun takes {again.seconds:.1f} s.",
        flush=True,
    )


def _time_download():
    from evalsweep.workers.storage import cache, client, transfer

    # rclone works out each ETag when it is first asked, which S3 does during the upload.
    weights = next(found for found in client.list_tree("s3://bucket/run") if found.address.endswith(".safetensors"))
    started = time.perf_counter()
    transfer.fetch(weights)
    seconds = time.perf_counter() - started
    shutil.rmtree(cache.folder())
    return seconds
