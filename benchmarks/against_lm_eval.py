"""One evalsweep run against lm-eval in a loop over the checkpoints, as whole processes, at float32."""

import itertools
import json
import math
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from timing import ROOT, timed

DATA = Path(os.environ.get("DATA_DIR") or ROOT.parent / "shared" / "data")
ENGINES = os.environ.get("ENGINES", "hf,vllm").split(",")
# The settings that our own engine gives vLLM on a CPU.
VLLM_ARGUMENTS = (
    "max_model_len=2048,enforce_eager=True,block_size=32,max_num_batched_tokens=1024,enable_prefix_caching=True"
)
VLLM_ENV = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
VLLM_ENV |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1"}
PINNED, NEWEST, RUNNER = (ROOT / name / "bin" for name in (".venv-vllm", ".venv-newest", ".venv-runner"))


class Work(NamedTuple):
    tasks: str
    limit: int
    shots: int


def blend(folder, count, *, chat=False):
    """Distinct checkpoints on the way from SmolLM2-135M to its Instruct version, whose tokenizer `chat` takes."""
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file, save_file

    if not DATA.is_dir():
        sys.exit(f"There are no datasets in {DATA}. Set DATA_DIR to a mirror laid out as for --data-dir.")
    wanted = {"allow_patterns": ["*.json", "*.txt", "*.safetensors"], "ignore_patterns": ["*/*"]}
    ends = [Path(snapshot_download(f"HuggingFaceTB/SmolLM2-135M{end}", **wanted)) for end in ("", "-Instruct")]
    base, tuned = (load_file(end / "model.safetensors") for end in ends)
    checkpoints = [folder / "blend" / f"checkpoint-{step}" for step in range(count)]
    for step, checkpoint in enumerate(checkpoints):
        shutil.copytree(ends[chat], checkpoint, ignore=shutil.ignore_patterns("*.safetensors"))
        weights = {name: tensor.lerp(tuned[name], step / count) for name, tensor in base.items()}
        save_file(weights, checkpoint / "model.safetensors", {"format": "pt"})
    return checkpoints


def lm_eval(programs, checkpoint, backend, batch, work):
    """Returns its time and its scores."""
    arguments = f"pretrained={checkpoint},dtype=float32" + (f",{VLLM_ARGUMENTS}" if backend == "vllm" else "")
    with tempfile.TemporaryDirectory() as output:
        command = [programs / "python", Path(__file__).with_name("lm_eval_on_mirror.py"), DATA, "--model", backend]
        command += ["--model_args", arguments, "--tasks", work.tasks, "--limit", work.limit]
        command += ["--num_fewshot", work.shots, "--batch_size", batch, "--output_path", output]
        command += ["--device", "cpu"] if backend == "hf" else []
        seconds = timed(command, output, VLLM_ENV if backend == "vllm" else None).seconds
        return seconds, json.loads(next(Path(output).rglob("results*.json")).read_text())["results"]


def loop(programs, checkpoints, backend, batches, work):
    """Each batch size is tried on the first checkpoint. Only the fastest is counted, and used for the rest."""
    tried = {batch: lm_eval(programs, checkpoints[0], backend, batch, work) for batch in batches}
    best = min(tried, key=lambda batch: tried[batch][0])
    runs = [tried[best], *(lm_eval(programs, checkpoint, backend, best, work) for checkpoint in checkpoints[1:])]
    times = [round(seconds) for seconds, _ in runs]
    trials = ", ".join(f"{batch}: {seconds:.0f} s" for batch, (seconds, _) in tried.items())
    print(f"lm-eval on {backend}: {times} s, at batch size {best} (first checkpoint at {trials})", flush=True)
    return sum(seconds for seconds, _ in runs), [scores for _, scores in runs]


def sweep(programs, folder, engine, work):
    command = [programs / "evalsweep", "run", "-c", "blend", "-t", work.tasks, "--limit", work.limit, "--json"]
    command += ["--fewshot", work.shots, "--engine", engine, "--engine-arg", "dtype=float32"]
    ours = timed([*command, "--data-dir", DATA, "--store", engine], folder)
    if fallbacks := ours.outcome["fallbacks"]:
        sys.exit(f"A shortcut was off: {fallbacks}")
    spent = {name: round(seconds) for name, seconds in ours.outcome["seconds"].items()}
    print(f"evalsweep on {engine}: {ours.seconds:.0f} s, {spent}, {ours.outcome['engines']}", flush=True)
    return ours


def compare(folder, engine, count, batches, work, *, programs=PINNED, stride=1):
    """lm-eval runs on every `stride`th checkpoint, and its time is scaled to all. Returns our outcome."""
    checkpoints = blend(folder, count)
    ours = sweep(programs, folder, engine, work)
    seconds, scores = loop(programs, checkpoints[::stride], engine, batches if engine == "hf" else ["auto"], work)
    rows = [row for row in ours.outcome["scores"] if row["step"] % stride == 0]
    for row in rows:
        expected = scores[row["step"] // stride][row["task"]][f"{row['metric']},{row['filter']}"]
        if not math.isclose(row["value"], expected, rel_tol=1e-3):
            sys.exit(f"The scores differ: lm-eval has {expected} for {row}")
    ratio = stride * seconds / ours.seconds
    print(f"on {engine}: {ratio:.2f} times faster than {stride * seconds:.0f} s; {len(rows)} scores agree", flush=True)
    return ours.outcome


def distinct_tokens(folder, store):
    """The size of the prefix tree of what one checkpoint must be run on."""
    from evalsweep.orchestrator import Store
    from evalsweep.tasks.requests import Request
    from evalsweep.workers.encoding import Encoder, load_tokenizer
    from evalsweep.workers.prefixes import shared_length

    encoder = Encoder(load_tokenizer(folder / "blend" / "checkpoint-0", trust_remote_code=False))
    rows = map(json.loads, Store(folder / store).samples(checkpoint="blend@0")["requests"].to_pylist())
    requests = [Request(request["kind"], request["prompt"], request["continuation"]) for row in rows for request in row]
    inputs = sorted(span.tokens[:-1] for (span,) in encoder.spans(requests))
    return sum(len(ids) - shared_length(before, ids) for before, ids in itertools.pairwise([[], *inputs]))


def print_tokens(folder, engine, count, outcome):
    computed, distinct = outcome["tokens"]["computed"], count * distinct_tokens(folder, engine)
    alone = computed + outcome["tokens"]["saved"]
    print(f"{computed:,} tokens computed of {distinct:,} distinct, {computed / distinct:.2f} times; {alone:,} unshared")


def choices(folder):
    work = Work("mmlu_anatomy,arc_easy", 16, 5)
    for engine in ENGINES:
        count, settings = (8, {"programs": NEWEST}) if engine == "hf" else (32, {"stride": 8})
        outcome = compare(folder / engine, engine, count, [1, 4, 16], work, **settings)
        print_tokens(folder / engine, engine, count, outcome)


def runner_tokens(folder):
    """Only tokens are counted, since Triton's interpreter says nothing of a GPU's speed."""
    blend(folder, 1)
    print_tokens(folder, "vllm", 1, sweep(RUNNER, folder, "vllm", Work("arc_easy", 16, 5)).outcome)


def generation(folder):
    for engine in ENGINES:
        compare(folder / engine, engine, 4, [4, 8], Work("gsm8k", 8, 5))


def unshared(folder):
    for engine in ENGINES:
        compare(folder / engine, engine, 1, [4, 16], Work("lambada_openai", 500, 0))
