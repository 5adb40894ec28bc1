"""Real evals give the messages and the scores that Inspect itself gives on the same model, greedy, at float32."""

import json
import shutil
import subprocess
import sys

import pytest

from support import tiny
from support.talks import TOOL_TEMPLATE
from support.user import ROOT, SUPPORT, read_trace, scripted

pytestmark = pytest.mark.slow

MT_BENCH = f"{ROOT}/examples/inspect/mt_bench.py@mt_bench"
REAL = ("--engine", "hf", "--engine-arg", "dtype=float32")


def inspect_itself(user, data, *runs):
    command = [sys.executable, SUPPORT / "inspect_itself.py", data, json.dumps(runs, default=str)]
    env = user.env | dict.fromkeys(("INSPECT_CACHE_DIR", "XDG_DATA_HOME"), str(user.folder / "inspect"))
    ended = subprocess.run(command, env=env, cwd=user.folder, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr[-3000:]
    return json.loads(ended.stdout.splitlines()[-1])


def assert_equal(user, task, theirs, *more):
    """Returns each sample's score."""
    ours = user.query("samples", "-t", task, *more)
    scores = [next(iter(row["metrics"].values())) for row in ours]
    for row, score, sample in zip(ours, scores, theirs["samples"], strict=True):
        assert [[turn["role"], turn["content"].strip()] for turn in row["conversation"]] == [
            [role, text.strip()] for role, text in sample["messages"]
        ]
        (value,) = sample["scores"].values()
        assert score == {"C": 1, "I": 0, "N": 0}.get(value, value)
    rows = user.query("scores", "-t", task, *more)
    metrics = {row["metric"]: row["value"] for row in rows} | {"stderr": rows[0]["stderr"]}
    # BFCL's standard errors by category are no scores.
    expected = {name: value for name, value in theirs["metrics"].items() if not name.endswith(("_sterr", "all2"))}
    assert metrics == pytest.approx(expected)
    return scores


def test_single_turns_several_turns_and_a_judge(user, smollm, roomy_model, shared_data):
    user.data = ["--data-dir", shared_data]
    questions = {"questions": shared_data / "judged" / "mt-bench" / "question.jsonl"}
    tasks = [
        {"name": "inspect:arc_easy", "limit": 8, "gen": {"max_gen_toks": 12}},
        {"name": "inspect:gsm8k", "limit": 3, "gen": {"max_gen_toks": 32}, "task_args": {"fewshot": 0}},
        {"name": f"inspect:{MT_BENCH}", "limit": 3, "gen": {"max_gen_toks": 12}, "task_args": questions},
    ]
    sweep = user.write_sweep(checkpoints=[smollm], tasks=tasks)
    # No model that is small enough keeps to a verdict's form, so a tiny one is taught a rating for each answer.
    judge = tiny.copy(roomy_model, user.folder / "judge")
    (user.folder / "says.json").write_text('[["", "[[1]]"]]')
    listening = ("--judge-engine", "scripted", "--judge-engine-arg", "says=says.json", "--judge-engine-arg", "trace=t")
    user.run(sweep, *REAL, "--judge", judge, *listening)
    prompts = sorted(line["prompt"] for line in read_trace(user.folder / "t"))
    tiny.teach(judge, {prompt: f"[[{rating}]]" for prompt, rating in zip(prompts, (1, 2, 3, 5, 8, 9), strict=True)})
    user.run(sweep, *REAL, "--judge", judge, "--judge-engine", "hf", "--tag", "taught")
    arc, gsm8k, mt_bench = inspect_itself(
        user,
        shared_data,
        {"task": "inspect_evals/arc_easy", "model": smollm, "limit": 8, "max_tokens": 12},
        {"task": "inspect_evals/gsm8k", "model": smollm, "limit": 3, "max_tokens": 32, "task_args": {"fewshot": 0}},
        {"task": MT_BENCH, "model": smollm, "judge": judge, "limit": 3, "max_tokens": 12, "task_args": questions},
    )
    assert_equal(user, "inspect:arc_easy", arc)
    assert_equal(user, "inspect:gsm8k", gsm8k)
    assert sum(assert_equal(user, "inspect:mt_bench.py@mt_bench", mt_bench, "--tag", "taught")) == 14


def test_tool_calls_on_bfcl(user, roomy_model, shared_data):
    given, cache = shared_data / "tools" / "bfcl", user.folder / "cache" / "BFCL"
    (cache / "possible_answer").mkdir(parents=True)
    for category in ("simple_python", "parallel"):
        for suffix, folder in (("", cache), (".answers", cache / "possible_answer")):
            lines = (given / f"{category}{suffix}.jsonl").read_text().splitlines(keepends=True)
            (folder / f"BFCL_v4_{category}.json").write_text("".join(lines[: 4 if "simple" in category else 1]))
    user.env["INSPECT_EVALS_CACHE_DIR"] = str(cache.parent)
    model = tiny.copy(roomy_model, user.folder / "model")
    (model / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    categories = {"categories": ["simple_python", "parallel"]}
    task = ("-c", model, "-t", "inspect:bfcl", "-T", f"categories={json.dumps(categories['categories'])}")
    (user.folder / "says.json").write_text("[]")
    user.run(*task, *scripted(trace="t", says="says.json"), "--store", "rehearsal")
    shutil.rmtree(user.folder / "rehearsal")

    def call(name, **arguments):
        return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"

    plays = (
        call("spotify_play", artist=name, duration=time) for name, time in (("Taylor Swift", 20), ("Maroon 5", 15))
    )
    replies = {
        "area of a triangle": call("calculate_triangle_area", base=10, height=5),
        "factorial of 5": call("math_factorial", number=6),
        "hypotenuse": "<tool_call>{oops}</tool_call>",
        "quadratic": "I cannot.",
        "Taylor Swift": "".join(plays),
    }
    prompts = [line["prompt"] for line in read_trace(user.folder / "t")]
    tiny.teach(model, {next(one for one in prompts if word in one): reply for word, reply in replies.items()})
    outcome = user.run(*task, *REAL)
    assert {row["unparsed_calls"] for row in outcome["scores"]} == {1}
    (theirs,) = inspect_itself(
        user, shared_data, {"task": "inspect_evals/bfcl", "model": model, "task_args": categories}
    )
    assert assert_equal(user, "inspect:bfcl", theirs) == [1, 1, 0, 0, 0]  # The parallel call comes first.
