"""Building RULER's samples, against lm-eval's building. No model runs on either side."""

import json
import os
import shutil
import subprocess
import sys
import time

from against_lm_eval import DATA, blend
from timing import EVALSWEEP, ROOT, timed

TASKS = "niah_single_1,niah_single_3,niah_multikey_2,niah_multiquery,ruler_vt,ruler_fwe,ruler_qa_hotpot"
LENGTH, LIMIT = 8192, 20


def write_mirror(folder):
    """Wikipedia stands in for the essays, and the questions are doubled, since lm-eval needs 500."""
    mirror = folder / "mirror"
    shutil.copytree(DATA / "ruler", mirror / "ruler", copy_function=shutil.copyfile)
    hotpot = mirror / "ruler" / "hotpot_dev_distractor_v1.json"
    hotpot.write_text(json.dumps(json.loads(hotpot.read_text()) * 2))
    pages = (DATA / "EleutherAI/wikitext_document_level/wikitext-2-raw-v1/test.jsonl").read_text().splitlines()
    (essays := mirror / "baber/paul_graham_essays/default").mkdir(parents=True)
    (essays / "train.jsonl").write_text("\n".join(json.dumps({"text": json.loads(line)["page"]}) for line in pages))
    (english := mirror / "tokenizers/punkt_tab/english").mkdir(parents=True)
    for name in ("abbrev_types.txt", "collocations.tab", "ortho_context.tab", "sent_starters.txt"):
        (english / name).touch()
    return mirror


def ruler(folder):
    checkpoints, mirror = blend(folder, 2), write_mirror(folder)
    env = {"NLTK_DATA": str(mirror)}
    flags = ["-t", TASKS, "--lengths", LENGTH, "--limit", LIMIT, "--data-dir", mirror, "--engine", "hf"]
    (whole, building), (again, _) = (prepare(["-c", checkpoint, *flags], folder, env) for checkpoint in checkpoints)
    job = {"mirror": mirror, "tokenizer": checkpoints[0], "limit": LIMIT}
    job["lengths"] = dict.fromkeys(TASKS.split(","), LENGTH)
    (folder / "job.json").write_text(json.dumps(job, default=str))
    theirs = timed(
        [sys.executable, ROOT / "tests" / "support" / "ruler_reference.py", "job.json", "theirs.json"], folder, env
    )

    expected = {
        prompt for samples in json.loads((folder / "theirs.json").read_text()).values() for prompt, _ in samples
    }
    if (ours := prompts(folder / ".evalsweep")) != expected:
        sys.exit(f"The samples differ: {len(ours & expected)} of lm-eval's {len(expected)} are ours too.")
    for what, ours, peer in (
        ("building", building, float(theirs.stdout.split()[-1])),
        ("in all", whole, theirs.seconds),
    ):
        print(f"{what}: evalsweep {ours:.1f} s, lm-eval {peer:.1f} s, {peer / ours:.1f} times faster")
    print(f"the second checkpoint: {again:.1f} s in all; all {len(expected)} prompts agree")


def prepare(flags, folder, env):
    """Its seconds in all, and from when the tokenizer is loaded, which is mostly importing transformers."""
    command, started = [EVALSWEEP, "prepare", *map(str, flags)], time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=os.environ | env, stderr=subprocess.PIPE, text=True) as process:
        lines = [(time.perf_counter(), line) for line in process.stderr]
    if process.returncode:
        sys.exit("".join(line for _, line in lines))
    ended = time.perf_counter()
    return ended - started, ended - next((at for at, line in lines if line.startswith("preparing")), ended)


def prompts(store):
    import pyarrow.parquet as pq

    return {prompt for shard in store.glob("shards/*/*") for prompt in pq.read_table(shard)["prompt"].to_pylist()}
