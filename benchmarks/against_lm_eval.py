"""One evalsweep run against lm-eval in a loop over the checkpoints, as whole processes, at float32."""

import itertools
import json
import math
import os
import shutil
import sys
import tempfile
from pathlib import Path

from timing import EVALSWEEP, ROOT, timed

DATA = Path(os.environ.get("DATA_DIR") or ROOT.parent / "shared" / "data")
ENGINES = os.environ.get("ENGINES", "hf,vllm").split(",")
# The settings that our own engine gives vLLM on a CPU.
VLLM_ARGUMENTS = (
    "max_model_len=2048,enforce_eager=True,block_size=32,max_num_batched_tokens=1024,enable_prefix_caching=True"
)
VLLM_ENV = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
VLLM_ENV |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1"}


def blend(folder, count):
    """Distinct checkpoints on the way from SmolLM2-135M to its Instruct version."""
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file, save_file

    if not DATA.is_dir():
        sys.exit(f"There are no datasets in {DATA}. Set DATA_DIR to a mirror laid out as for --data-dir.")
    wanted = {"allow_patterns": ["*.json", "*.txt", "*.safetensors"], "ignore_patterns": ["*/*"]}
    ends = [Path(snapshot_download(f"HuggingFaceTB/SmolLM2-135M{end}", **wanted)) for end in ("", "-Instruct")]
    base, tuned = (load_file(end / "model.safetensors") for end in ends)
    checkpoints = [folder / "blend" / f"checkpoint-{step}" for step in range(count)]
    for step, checkpoint in enumerate(checkpoints):
        shutil.copytree(ends[0], checkpoint, ignore=shutil.ignore_patterns("*.safetensors"))
        weights = {name: tensor.lerp(tuned[name], step / count) for name, tensor in base.items()}
        save_file(weights, checkpoint / "model.safetensors", {"format": "pt"})
    return checkpoints


def lm_eval(checkpoint, backend, batch, tasks, limit, shots):
    """Its time, and its scores."""
    arguments = f"pretrained={checkpoint},dtype=float32" + (f",{VLLM_ARGUMENTS}" if backend == "vllm" else "")
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, Path(__file__).with_name("lm_eval_on_mirror.py"), DATA, "--model", backend]
        command += ["--model_args", arguments, "--tasks", tasks, "--limit", limit, "--num_fewshot", shots]
        command += ["--batch_size", batch, "--output_path", output, *(["--device", "cpu"] if backend == "hf" else [])]
        seconds = timed(command, output, VLLM_ENV if backend == "vllm" else None).seconds
        return seconds, json.loads(next(Path(output).rglob("results*.json")).read_text())["results"]


def loop(checkpoints, backend, batches, *work):
    """Each batch size is tried on the first checkpoint. Only the fastest is counted, and used for the rest."""
    tried = {batch: lm_eval(checkpoints[0], backend, batch, *work) for batch in batches}
    best = min(tried, key=lambda batch: tried[batch][0])
    runs = [tried[best], *(lm_eval(checkpoint, backend, best, *work) for checkpoint in checkpoints[1:])]
    seconds = sum(own for own, _ in runs)
    trials = ", ".join(f"{batch}: {own:.0f} s" for batch, (own, _) in tried.items())
    print(f"lm-eval on {backend}: {seconds:.0f} s, at batch size {best} (first checkpoint at {trials})", flush=True)
    return seconds, [scores for _, scores in runs]


def compare(folder, count, batches, tasks, limit, shots):
    """Returns, per engine, our outcome, our time and lm-eval's time."""
    checkpoints, found = blend(folder, count), {}
    for engine in ENGINES:
        command = [EVALSWEEP, "run", "-c", "blend", "-t", tasks, "--limit", limit, "--fewshot", shots, "--json"]
        ours = timed(
            [*command, "--engine", engine, "--engine-arg", "dtype=float32", "--data-dir", DATA, "--store", engine],
            folder,
        )
        spent = {name: round(seconds) for name, seconds in ours.outcome["seconds"].items()}
        print(f"evalsweep on {engine}: {ours.seconds:.0f} s, {spent}, {ours.outcome['engines']}", flush=True)
        seconds, scores = loop(checkpoints, engine, batches if engine == "hf" else ["auto"], tasks, limit, shots)
        for row in ours.outcome["scores"]:
            expected = scores[row["step"]][row["task"]][f"{row['metric']},{row['filter']}"]
            if not math.isclose(row["value"], expected, rel_tol=1e-3):
                sys.exit(f"The scores differ: lm-eval has {expected} for {row}")
        print(
            f"on {engine}: {seconds / ours.seconds:.2f} times faster; all {len(ours.outcome['scores'])} scores agree",
            flush=True,
        )
        found[engine] = ours.outcome, ours.seconds, seconds
    return found


def distinct_tokens(folder, store):
    """The size of the prefix tree of what one checkpoint must be run on."""
    from evalsweep.orchestrator import Store
    from evalsweep.tasks.requests import Request
    from evalsweep.workers.encoding import Encoder, load_tokenizer
    from evalsweep.workers.prefixes import shared_length

    encoder = Encoder(load_tokenizer(folder / "blend" / "checkpoint-0", trust_remote_code=False))
    rows = map(json.loads, Store(folder / store).samples(checkpoint="blend@0")["requests"].to_pylist())
    requests = [Request(own["kind"], own["prompt"], own["continuation"]) for row in rows for own in row]
    inputs = sorted(span.tokens[:-1] for (span,) in encoder.spans(requests))
    return sum(len(own) - shared_length(before, own) for before, own in itertools.pairwise([[], *inputs]))


def choices(folder):
    found = compare(folder, 8, [1, 4, 16], "mmlu_anatomy,arc_easy", 16, 5)
    ours, theirs = (min(own[place] for own in found.values()) for place in (1, 2))
    print(f"faster engine against faster backend: {theirs / ours:.2f} times faster")
    distinct = 8 * distinct_tokens(folder, ENGINES[0])
    for engine, (outcome, _, _) in found.items():
        computed = outcome["tokens"]["computed"]
        print(f"on {engine}: {computed:,} tokens computed of {distinct:,} distinct, {computed / distinct:.2f} times")


def generation(folder):
    compare(folder, 4, [4, 8], "gsm8k", 8, 5)


def unshared(folder):
    compare(folder, 1, [4, 16], "lambada_openai", 500, 0)
