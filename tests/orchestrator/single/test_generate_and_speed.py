"""Tests `generate` and `speed`."""

import contextlib
import json

import pytest

from evalsweep.tasks.requests import Sampling
from evalsweep.workers.decoding import Text
from support.servers import Kobold
from support.user import User


def test_text_that_may_begin_a_stop_string_is_held_back():
    text, shown = Text(Sampling(9, ("\nQ:",)), "</s>"), []
    for piece in ("one", "\n", "Q", "uite<", "/b>\nQ", ": more"):
        text.write(piece)
        shown.append(text.settled)
    assert shown == ["one", "one", "one", "one\nQuite", "one\nQuite</b>", "one\nQuite</b>"]


def test_generate_gives_a_sweeps_answer_with_its_ids_and_leaves_no_store(finished, tmp_path, engine):
    sample = next(row for row in finished[2].query("samples", "-c", "math@20", "-t", "write") if row["responses"][0])
    user, (request,) = User(tmp_path, None), sample["requests"]
    arguments = ("-c", finished[0][1] / "checkpoint-20", "--engine", engine, "--gen", 'until=["\\n", "and"]')
    done = user.call("generate", *arguments, "--prompt", sample["prompt"], "--max-tokens", 12, "--show-tokens")
    counts, ended, prompt_ids, ids = done.stderr.splitlines()
    shown = (char if char.isprintable() or char in "\n\t" else repr(char)[1:-1] for char in sample["responses"][0])
    assert done.stdout == "".join(shown) + "\n"
    assert f"{len(json.loads(prompt_ids.partition(':')[2]))} prompt tokens at" in counts
    assert f"{request['tokens']} generated tokens" in counts and f"({request['finish_reason']})" in ended
    assert len(json.loads(ids.partition(":")[2])) == request["tokens"]
    assert not list(tmp_path.iterdir()) and not user.processes()


def test_speed_is_stored_with_its_hardware_beside_the_scores(returning, finished):
    user = returning
    rows = user.query("speed", "-c", finished[0][1] / "checkpoint-20", "--engine", "hf", "--runs", 3, "--tag", "cpu")
    assert [(row["prompt_tokens"], row["generated_tokens"], row["state"]) for row in rows] == [
        (*sizes, state) for sizes in ((38, 128), (1650, 32)) for state in ("cold", "cached")
    ]
    assert all(row["identical"] and "cores" in row["hardware"] for row in rows)
    assert all(0 < row["prompt_per_s_low"] <= row["prompt_per_s"] <= row["prompt_per_s_high"] for row in rows)
    stored = [row for row in user.query("scores", "--tag", "cpu") if row["main"]]
    assert [row["value"] for row in stored] == [rows[0]["generated_per_s"], rows[2]["prompt_per_s"]]
    assert stored[0]["options"]["speed"]["hardware"] == rows[0]["hardware"]
    heading, _, line, _ = user.call("scores", "-t", "exam,speed", "--format", "md").stdout.splitlines()
    assert heading.count("speed (") == 2 and line.startswith("| math@20 |") and line.count("±") == 3
    timed = user.query("compare", "math@20", "math@20", "-t", "speed")
    assert [(row["verdict"], row["p"]) for row in timed] == [("untested", None)] * 2
    assert not any("speed" in task for task in user.query("best")[0]["tasks"])


def test_answer_that_comes_whole_is_timed_by_its_server(tmp_path):
    user = User(tmp_path, None)
    with contextlib.closing(Kobold(delay=0.05)) as server:
        arguments = ("-c", "smol", "--engine-arg", f"url={server.url}", "--runs", 2)
        rows = user.query("speed", *arguments, "--prompt", "my own", "--max-tokens", 5, "--hardware", "a laptop")
        assert "do not fit the window" in user.call("speed", *arguments, "--size", "1020+8", status=2).stderr
    assert {(row["generated_per_s"], row["prompt_tokens"], row["hardware"]) for row in rows} == {(500, 4, "a laptop")}
    assert rows[0]["first_token_s"] > 0.04
    prompts = [body["prompt"] for body in server.asked if body["prompt"].endswith("my own")]
    assert len(prompts) == 5 and prompts[0] != prompts[1] == prompts[2] != prompts[3] == prompts[4]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["generate", "-p", "a"], "no checkpoint is given"),
        (["generate", "-c", "{run}/checkpoint-20"], "no prompt is given"),
        (["generate", "-c", "{run}", "-p", "a"], "Name one checkpoint"),
        (["generate", "-c", "{run}/checkpoint-20", "-p", "a", "--engine", "llamacpp"], "cannot load a folder"),
        (["speed", "-c", "{run}", "--size", "512"], "Write it as 512+64"),
    ],
)
def test_bad_flags_are_explained(finished, tmp_path, arguments, expected):
    words = (word.format(run=finished[0][1]) for word in arguments)
    assert expected in User(tmp_path, None).call(*words, status=2).stderr
