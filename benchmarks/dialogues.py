"""MT-Bench's two turns: against `inspect eval` in a loop, and what a judged sweep's rerun and memory come to."""

import json
import os
import sys
import time

import release
from against_lm_eval import DATA, blend
from overhead import write_checkpoints
from timing import EVALSWEEP, ROOT, timed

TASK = ROOT / "examples" / "inspect" / "mt_bench.py"
QUESTIONS = DATA / "judged" / "mt-bench" / "question.jsonl"
BUDGET = 64
BATCH_SIZES = (8, 32)
_TIE = 1e-3


def inspect_eval(folder, checkpoint, batch):
    """Returns its time, and each sample's conversation."""
    from inspect_ai.log import read_eval_log

    logs = folder / f"logs-{checkpoint.name}-{batch}"
    command = [EVALSWEEP.with_name("inspect"), "eval", TASK.name, *_task_arguments(folder)]
    command += ["--model", "hf/local", "-M", f"model_path={checkpoint}", "-M", "do_sample=false", "-M", "dtype=float32"]
    command += ["-M", f"batch_size={batch}", "--max-connections", batch, "--max-tokens", BUDGET]
    own = dict.fromkeys(("INSPECT_CACHE_DIR", "XDG_DATA_HOME"), str(folder / "inspect"))
    seconds = timed([*command, "--display", "none", "--log-dir", logs], TASK.parent, own).seconds
    samples = sorted(read_eval_log(next(logs.glob("*.eval"))).samples, key=lambda sample: sample.id)
    return seconds, [[{"role": turn.role, "content": turn.text} for turn in sample.messages] for sample in samples]


def _task_arguments(folder):
    return "-T", f"questions={folder / 'questions.jsonl'}", "-T", "judged=false"


def parts_harmlessly(checkpoint, ours, theirs):
    """Tells whether two conversations part at a near tie, or where the budget has cut a character in two."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    turn = next(place for place, pair in enumerate(zip(ours, theirs, strict=True)) if pair[0] != pair[1])
    if ours[turn]["content"] == theirs[turn]["content"].rstrip("\N{REPLACEMENT CHARACTER}"):
        print(f"An answer of {checkpoint.name} ends within a character, which only Inspect marks.")
        return True
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    prompt = tokenizer.apply_chat_template(ours[:turn], add_generation_prompt=True)["input_ids"]
    answers = [tokenizer.encode(side[turn]["content"], add_special_tokens=False) for side in (ours, theirs)]
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        best, second = model(torch.tensor([prompt + os.path.commonprefix(answers)])).logits[0, -1].topk(2).values  # noqa: RUF071
    print(f"An answer of {checkpoint.name} parts from Inspect's where two logits are {best - second:.1e} apart.")
    return best - second < _TIE


def against_inspect(folder):
    """There is no judge, since no model that two cores can run keeps to a verdict's form."""
    lines = QUESTIONS.read_text().splitlines(keepends=True)
    checkpoints = blend(folder, 4, chat=True)
    for name, picked in (("every fourth question", lines[::4]), ("the first 20 questions", lines[:20])):
        print(f"-- {name}", flush=True)
        (own := folder / name.replace(" ", "-")).mkdir()
        (own / "questions.jsonl").write_text("".join(picked))
        _compare(own, checkpoints)


def _compare(folder, checkpoints):
    from evalsweep import Store

    command = [EVALSWEEP, "run", "-c", checkpoints[0].parent, "-t", f"inspect:{TASK}", *_task_arguments(folder)]
    command += ["--gen", f"max_gen_toks={BUDGET}", "--json"]
    ours = timed([*command, "--engine", "hf", "--engine-arg", "dtype=float32", "--store", "store"], folder)
    spent = {name: round(seconds) for name, seconds in ours.outcome["seconds"].items()}
    print(f"evalsweep: {ours.seconds:.0f} s, {spent}, {ours.outcome['engines']}, {ours.outcome['tokens']}", flush=True)
    tried = {batch: inspect_eval(folder, checkpoints[0], batch) for batch in BATCH_SIZES}
    best = min(tried, key=lambda batch: tried[batch][0])
    runs = [tried[best], *(inspect_eval(folder, checkpoint, best) for checkpoint in checkpoints[1:])]
    trials = ", ".join(f"{batch}: {seconds:.0f} s" for batch, (seconds, _) in tried.items())
    print(f"Inspect: {[round(seconds) for seconds, _ in runs]} s, at batch size {best} (first checkpoint at {trials})")
    alike = 0
    for step, (_, of_inspect) in enumerate(runs):
        conversations = Store(folder / "store").samples(checkpoint=f"blend@{step}")["conversation"].to_pylist()
        for mine, theirs in zip(map(json.loads, conversations), of_inspect, strict=True):
            alike += mine == theirs
            if mine != theirs and not parts_harmlessly(checkpoints[step], mine, theirs):
                sys.exit(f"The answers of blend@{step} differ from Inspect's:\n{mine}\n{theirs}")
    total = sum(seconds for seconds, _ in runs)
    print(f"{total / ours.seconds:.2f} times faster than {total:.0f} s; {alike} conversations are alike", flush=True)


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
