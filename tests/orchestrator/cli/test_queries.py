"""Tests `scores`, `samples`, `status`, `tasks`, `--help` and the Python API."""

import csv
import io
import json
import os
import pty
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from evalsweep.orchestrator import InputError, Store, Sweep, run
from evalsweep.orchestrator.cli import COMMANDS, app, output, sample_views
from evalsweep.orchestrator.cli.options import Format
from support.command_reference import render
from support.user import DEFINITIONS, ROOT


def test_scores_have_the_promised_fields_in_order_of_step(finished):
    _, outcome, user = finished
    rows = user.query("scores")
    promised = "model checkpoint step fingerprint task task_hash variant engine engine_key limit metric filter value"
    assert rows[0].keys() >= {*promised.split(), "stderr", "n", "truncated", "capped", "finished_at"}
    assert rows == outcome["scores"]
    assert [(row["model"], row["checkpoint"], row["step"]) for row in (rows[0], rows[-1])] == [
        ("math", "checkpoint-20", 20),
        ("math", "checkpoint-100", 100),
    ]
    assert len({row["variant"] for row in rows if row["task"] == "exam"}) == 1


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["-c", "math@20", "-t", "choose"], {(20, "choose")}),
        (["-c", "runs/math/checkpoint-100/", "-t", "e*"], {(100, "exam"), (100, "either"), (100, "exam::paper")}),
        (["-c", "runs/math", "--metric", "exact_match"], {(20, "write"), (100, "write")}),
        (["--model", "ma*", "-c", "checkpoint-20", "-t", "exam,judge"], {(20, "exam"), (20, "judge")}),
        (["--model", "other"], set()),
    ],
)
def test_scores_are_filtered(finished, flags, expected):
    assert {(row["step"], row["task"]) for row in finished[2].query("scores", *flags)} == expected


def test_every_format_shows_the_same_score(finished):
    user, flags = finished[2], ("scores", "-c", "math@20", "-t", "exam")
    (row,) = user.query(*flags)
    assert f"{row['value']:.4f}  ± {row['stderr']:.4f}  150" in user.call(*flags, "--long").stdout
    assert f"math@20  {row['value']:.4f} ±{row['stderr']:.4f}" in user.call(*flags).stdout
    assert f"| math@20 | {row['value']:.4f} ±{row['stderr']:.4f} |" in user.call(*flags, "--format", "md").stdout
    (line,) = csv.DictReader(io.StringIO(user.call(*flags, "--format", "csv").stdout))
    assert float(line["value"]) == row["value"]


def test_samples_have_a_row_per_filter_with_their_requests(finished):
    rows = finished[2].query("samples", "-c", "math@20", "-t", "write")
    assert [(row["doc_id"], row["filter"]) for row in rows[:3]] == [(0, "whole"), (0, "number"), (1, "whole")]
    first = rows[0]
    assert len(rows) == 100
    assert first["prompt"] == f"What is {first['doc']['a']} + {first['doc']['b']}?\nAnswer:"
    assert first["target"] == str(first["doc"]["a"] + first["doc"]["b"])
    assert first["filtered"] == first["responses"]
    assert first["requests"][0].keys() >= {"kind", "prompt", "continuation", "repeat", "is_greedy", "finish_reason"}


def test_model_output_stays_text(finished, capsys):
    row = finished[2].query("samples", "-t", "write", "--limit", 1)[0]
    row |= {"prompt": "=1+1", "responses": ["\x1b[2J[bold] <b>|"]}
    for form, expected in ((Format.table, r"\x1b[2J[bold] <b>|"), (Format.md, r"\<b\>\|"), (Format.csv, "'=1+1")):
        output.print_rows(form, [row], sample_views.cards if form == Format.table else sample_views.lines)
        printed = capsys.readouterr().out
        assert expected in printed and "\x1b" not in printed


def test_run_records_its_spec_versions_hardware_and_time(finished):
    (recorded,) = finished[2].query("status")
    assert (recorded["state"], recorded["requests"]["done"], recorded["requests"]["total"]) == ("complete", 1100, 1100)
    assert [task["name"] for task in recorded["spec"]["tasks"]] == ["choose", "write", "exam"]
    assert recorded["versions"]["lm_eval"] == "0.4.13" and recorded["hardware"]["cores"] >= 1
    seconds = recorded["seconds"]
    assert 0 < seconds["loading"] < seconds["total"] and 0 < seconds["computing"] < seconds["total"]
    assert [node["versions"]["torch"] for node in recorded["nodes"].values()] == [recorded["versions"]["torch"]]


def test_querying_makes_no_store(user):
    result = user.call("scores", "--store", "typo", "--format", "json")
    assert json.loads(result.stdout) == [] and "There is no store at" in result.stderr
    assert not (user.folder / "typo").exists()


def test_tasks_lists_the_harness_and_the_users_own(user):
    kinds = {row["name"]: row["kind"] for row in user.query("tasks", "--include-path", DEFINITIONS)}
    assert [kinds[name] for name in ("mmlu", "ai2_arc", "gsm8k", "exam", "choose")] == [
        "group",
        "tag",
        "task",
        "group",
        "task",
    ]
    assert [row["name"] for row in user.query("tasks", "mmlu_anatom?")] == ["mmlu_anatomy"]


def test_terminal_shows_each_checkpoints_rate_and_time_left(user, model):
    reading, writing = pty.openpty()
    user.env |= {"TERM": "xterm", "COLUMNS": "80"}
    arguments = ("-c", model, "-t", "choose", "--engine", "scripted", "--engine-arg", "delay=0.02")
    driver = user.start("run", *user.data, *arguments, stderr=writing)
    os.close(writing)
    screen = b""
    with pytest.raises(OSError), os.fdopen(reading, "rb", buffering=0) as terminal:
        while True:
            screen += terminal.read(4096)
    assert "choose" in driver.communicate()[0]
    assert any(all(part in line for part in (b"tiny", b"/200", b"tokens/s", b"s left")) for line in screen.splitlines())


def test_python_api_runs_from_a_script_without_a_main_guard(user, model, mirror):
    (user.folder / "script.py").write_text(
        "import sys\n"
        "from evalsweep.orchestrator import Store, Sweep, run\n"
        f"sweep = Sweep(checkpoints=[{str(model)!r}], tasks=['choose'], engine='scripted', data_dir={str(mirror)!r},\n"
        f"              include_path={str(DEFINITIONS)!r}, engine_args={{'api_key': 'hunter2'}})\n"
        "outcome = run(sweep)\n"
        "print(outcome.status, outcome.requests.computed, Store().scores().num_rows, 'ray' in sys.modules)\n"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=user.folder, env=user.env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("complete 200 2 False\n", "")
    assert not any(b"hunter2" in file.read_bytes() for file in user.store.rglob("*") if file.is_file())


def test_store_returns_arrow_tables(finished):
    _, outcome, user = finished
    store = Store(user.store)
    assert store.scores()["value"].to_pylist() == [row["value"] for row in outcome["scores"]]
    assert store.scores(checkpoint="math@100", task=["exam", "exam::paper"]).num_rows == 2
    assert len(json.loads(store.samples(task="choose")["responses"][0].as_py())) == 4
    assert store.runs()["state"].to_pylist() == ["complete"]
    with pytest.warns(UserWarning, match="no store"):
        assert Store(user.folder / "none").scores().schema == store.scores().schema


def test_python_api_raises_input_errors(tmp_path):
    with pytest.raises(InputError, match="fewshot cannot be -1"):
        Sweep(checkpoints="x", tasks="y", fewshot=-1)
    with pytest.raises(InputError, match="does not exist"):
        run(Sweep(checkpoints=tmp_path / "absent", tasks="arc_easy"), store=tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_help_lists_each_command_once_under_its_heading():
    sections = CliRunner().invoke(app, ["--help"]).stdout.split("\n\n")[-len(COMMANDS) :]
    listed = {lines[0]: [line.split()[0] for line in lines[1:]] for lines in map(str.splitlines, sections)}
    assert listed == {f"{heading}:": list(commands) for heading, commands in COMMANDS.items()}
    assert sum(map(len, listed.values())) == len(app.registered_commands)


def test_command_reference_is_current():
    assert (ROOT / "docs" / "commands.md").read_text() == render(), "run `make docs`"
