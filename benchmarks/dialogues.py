"""MT-Bench's two turns: against `inspect eval` in a loop, and what a judged sweep's rerun and memory come to."""

import json
import sys
import time

import release
from against_lm_eval import DATA, blend
from overhead import write_checkpoints
from timing import EVALSWEEP, ROOT, timed

TASK = ROOT / "examples" / "inspect" / "mt_bench.py"
QUESTIONS = DATA / "judged" / "mt-bench" / "question.jsonl"
LIMIT, BUDGET = 20, 64
BATCH_SIZES = (8, 32)


def inspect_eval(folder, checkpoint, batch):
    """Returns its time, and each sample's last answer."""
    from inspect_ai.log import read_eval_log

    logs = folder / f"logs-{checkpoint.name}-{batch}"
    command = [EVALSWEEP.with_name("inspect"), "eval", TASK.name, "-T", f"questions={QUESTIONS}", "-T", "judged=false"]
    command += ["--model", "hf/local", "-M", f"model_path={checkpoint}", "-M", "do_sample=false", "-M", "dtype=float32"]
    command += ["-M", f"batch_size={batch}", "--max-connections", batch, "--max-tokens", BUDGET, "--limit", LIMIT]
    own = dict.fromkeys(("INSPECT_CACHE_DIR", "XDG_DATA_HOME"), str(folder / "inspect"))
    seconds = timed([*command, "--display", "none", "--log-dir", logs], TASK.parent, own).seconds
    samples = read_eval_log(next(logs.glob("*.eval"))).samples
    return seconds, [sample.output.completion.strip() for sample in sorted(samples, key=lambda sample: sample.id)]


def against_inspect(folder):
    """There is no judge, since no model that two cores can run keeps to a verdict's form."""
    from evalsweep import Store

    checkpoints = blend(folder, 4, chat=True)
    command = [EVALSWEEP, "run", "-c", "blend", "-t", f"inspect:{TASK}", "-T", f"questions={QUESTIONS}"]
    command += ["-T", "judged=false", "--limit", LIMIT, "--gen", f"max_gen_toks={BUDGET}", "--json"]
    ours = timed([*command, "--engine", "hf", "--engine-arg", "dtype=float32", "--store", "store"], folder)
    spent = {name: round(seconds) for name, seconds in ours.outcome["seconds"].items()}
    print(f"evalsweep: {ours.seconds:.0f} s, {spent}, {ours.outcome['engines']}", flush=True)
    tried = {batch: inspect_eval(folder, checkpoints[0], batch) for batch in BATCH_SIZES}
    best = min(tried, key=lambda batch: tried[batch][0])
    runs = [tried[best], *(inspect_eval(folder, checkpoint, best) for checkpoint in checkpoints[1:])]
    trials = ", ".join(f"{batch}: {seconds:.0f} s" for batch, (seconds, _) in tried.items())
    print(f"Inspect: {[round(seconds) for seconds, _ in runs]} s, at batch size {best} (first checkpoint at {trials})")
    for step, (_, theirs) in enumerate(runs):
        conversations = Store(folder / "store").samples(checkpoint=f"blend@{step}")["conversation"].to_pylist()
        if [json.loads(messages)[-1]["content"].strip() for messages in conversations] != theirs:
            sys.exit(f"The answers of blend@{step} differ from Inspect's.")
    total = sum(seconds for seconds, _ in runs)
    print(f"{total / ours.seconds:.2f} times faster than {total:.0f} s; {4 * LIMIT} conversations end alike")


def judged(folder):
    """All 80 questions, with the tests' instant engine as the model and as the judge. Each answer has 2 KB."""
    first = write_checkpoints(folder, 128, max_position_embeddings=32768)
    (folder / "says.json").write_text(json.dumps([[r"as in \[\[7\]\]", "[[#]]"], ["", "I say ######## so. " * 100]]))
    time.sleep(2)  # Digests of newer files are not remembered.
    command = [*release.CURRENT.command, "run", "-c", "run", "-t", QUESTIONS, "--judge", first, "--json"]
    for role in ("", "judge-"):
        command += [f"--{role}engine", "scripted", f"--{role}engine-arg", "says=says.json"]
    for count in (8, 128):
        sweep = [*command, "--last", count, "--store", f"store-{count}"]
        run = timed(sweep, folder, release.CURRENT.env, with_children=True)
        again = timed(sweep, folder, release.CURRENT.env)
        if again.outcome["requests"]["computed"] or any(again.outcome["engines"].values()):
            sys.exit(f"The rerun has asked again: {again.outcome['requests']}")
        print(
            f"{count} checkpoints: {run.outcome['requests']['computed']:,} requests in {run.seconds:.0f} s; "
            f"peak {run.peak_bytes / 1e6:,.0f} MB in the driver, {run.largest_bytes / 1e6:,.0f} MB in any process; "
            f"the rerun asks nothing, in {again.seconds:.1f} s",
            flush=True,
        )
