"""A `Session` secures, orders, bounds and answers what a trainer submits."""

import errno
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from evalsweep import InputError, Session, Sweep, run
from evalsweep.orchestrator.history.rows import run_rows
from evalsweep.orchestrator.session import environment
from support import fork_server, hub, races, ray_cluster, tiny
from support.user import DEFINITIONS, alive, count_right_responses, read_trace, scripted, values, wait_for


@pytest.fixture
def sweep(mirror):
    def make(**engine_args):
        settings = {"tasks": ["choose"], "engine": "scripted", "include_path": DEFINITIONS, "data_dir": mirror}
        settings |= engine_args.pop("settings", {})
        return Sweep(**settings, engine_args={name: _plain(value) for name, value in engine_args.items()})

    return make


def _plain(value):
    return str(value) if isinstance(value, Path) else value


def wait_until_held(user):
    wait_for(lambda: run_rows(user.store)[0]["requests"]["done"] == 10)


def hand_in(session, model, folder, step):
    """Saves a checkpoint, submits it and deletes it, as a trainer that keeps none would. Another copy is its proof."""
    tiny.copy(model, folder / "proof" / f"checkpoint-{step}", change=step)
    future = session.submit(saved := tiny.copy(model, folder / "math" / f"checkpoint-{step}", change=step))
    shutil.rmtree(saved)
    return future


def copies_left(folder):
    return [path for pattern in (".evalsweep-*", "_evalsweep") for path in folder.rglob(pattern)]


def test_deleted_checkpoints_get_the_scores_of_a_run_from_one_engine(user, model, sweep):
    with Session(sweep(settings={"engine": "hf", "tasks": ["choose", "write", "exam"]})) as session:
        saved = tiny.copy(model, user.folder / "math" / "sft-step1")
        (saved / "optimizer.pt").write_bytes(b"large")
        (saved / "trainer_state.json").write_text(json.dumps({"global_step": 1, "num_input_tokens_seen": 4096}))
        future = session.submit("math/sft-step1")
        assert not future.done() and not list(user.store.rglob("optimizer.pt"))
        shutil.rmtree(saved)
        first = future.result(120)
        second = session.submit(other := tiny.build_model(user.folder / "math" / "sft-step2", seed=1)).result(120)
        again = session.submit(other).result(120)
    assert (first.status, first.model, first.step, first.path) == ("complete", "math", 1, str(saved))
    assert first.scores[0]["tokens"] == 4096
    assert [(one.engines.starts, one.engines.swaps) for one in (first, second, again)] == [(1, 0), (0, 1), (0, 0)]
    assert first.requests == second.requests and first.requests.pending == 0 < first.requests.computed
    assert again.requests.reused == again.requests.total and values(again.scores) == values(second.scores)
    assert session.close().requests.computed == 2 * first.requests.computed
    assert not copies_left(user.folder) and not user.processes()
    for outcome, checkpoint in ((first, model), (second, other)):
        alone = user.run("-c", checkpoint, "-t", "choose,write,exam", "--engine", "hf", "--store", "other")
        assert values(outcome.scores) == values(alone["scores"])
    assert user.run("-c", "math", "-t", "choose", "--engine", "hf")["requests"]["computed"] == 0
    with pytest.raises(InputError, match="the session is closed"):
        session.submit(other)


def test_newest_goes_first_and_the_oldest_are_dropped_when_they_hold_too_much(user, model, sweep, gate, caplog):
    size = sum(file.stat().st_size for file in model.iterdir())
    with Session(sweep(gate=gate, trace=(trace := user.folder / "trace")), max_disk=int(3.5 * size)) as session:
        futures = {1: hand_in(session, model, user.folder, 1)}
        wait_until_held(user)
        for step in range(2, 7):
            futures[step] = hand_in(session, model, user.folder, step)
            wait_for(lambda step=step: run_rows(user.store)[0]["requests"]["total"] == 200 * step)
        dropped = [futures[step].result(60) for step in (2, 3)]
        wait_for(lambda: len(copies_left(user.folder)) == 4)
        gate.unlink()
    assert all(one.status == "incomplete" and "raise `max_disk`" in one.problems[0] for one in dropped)
    assert "checkpoint-2: it was dropped" in caplog.text
    proofs = {step: user.folder / "proof" / f"checkpoint-{step}" for step in (1, 6, 5, 4)}
    hashes = [hashlib.sha256((path / "model.safetensors").read_bytes()).hexdigest() for path in proofs.values()]
    assert list(dict.fromkeys(line["weights"] for line in read_trace(trace))) == hashes
    assert count_right_responses(user, *proofs.values()) == 800 and not copies_left(user.folder)
    assert [(gap["step"], gap["state"]) for gap in run_rows(user.store)[0]["gaps"]] == [(2, "lost"), (3, "lost")]


@pytest.mark.parametrize("resumed_by", ["the same sweep", "the same run", "evalsweep run"])
def test_trainer_that_raises_loses_nothing(user, model, sweep, gate, resumed_by):
    with pytest.raises(ZeroDivisionError), Session(sweep(gate=gate)) as session:
        futures = [hand_in(session, model, user.folder, step) for step in (1, 2)]
        wait_until_held(user)
        raise ZeroDivisionError
    assert [future.result(0).status for future in futures] == ["interrupted"] * 2
    gate.unlink()
    outcomes, steps = [], [1, 2]
    if resumed_by == "evalsweep run":
        assert user.run("-c", "math", "-t", "choose", *scripted())["requests"]["computed"] == 390
    else:
        is_same = resumed_by == "the same sweep"
        with Session(sweep(gate=gate) if is_same else sweep(), on_outcome=outcomes.append) as session:
            if not is_same:
                hand_in(session, model, user.folder, 3)
                steps.append(3)
        assert sorted(outcome.step for outcome in outcomes if outcome.status == "complete") == steps
        assert sum(outcome.requests.reused for outcome in outcomes) == 10
    assert count_right_responses(user, *(user.folder / "proof").iterdir()) == 200 * len(steps)
    assert not copies_left(user.folder)


def test_bad_checkpoint_fails_only_its_own_future(user, model, sweep, caplog):
    run_folder = user.folder / "math"
    with Session(sweep()) as session:
        (tiny.copy(model, run_folder / "checkpoint-1") / "model.safetensors").write_bytes(b"half")
        (tiny.copy(model, run_folder / "checkpoint-2") / "config.json").unlink()
        faults = {"math/checkpoint-1": "model.safetensors", "math/checkpoint-2": "config.json is missing"}
        faults |= {"math/checkpoint-3": "does not exist", "math": "holds 2 checkpoints"}
        for path, cause in faults.items():
            with pytest.raises(InputError, match=cause):
                session.submit(path).result(60)
            assert cause in caplog.text
        assert hand_in(session, model, user.folder, 4).result(60).status == "complete"
    assert not copies_left(user.folder)


def test_settings_that_are_wrong_are_refused_at_once(user, sweep):
    (user.folder / "mine").mkdir()
    (user.folder / "mine" / "notes.txt").touch()
    cases = [
        (sweep(settings={"tasks": ["chose"]}), {}, "Did you mean choose"),
        (sweep(settings={"engine": "auto"}, url="http://127.0.0.1:1"), {}, "a server keeps the weights"),
        (sweep(), {"devices": "all"}, "as nvidia-smi numbers them"),
        (sweep(settings={"ray": "auto"}), {"devices": 0}, "either `devices` or"),
        (sweep(), {"max_disk": "much"}, "max_disk cannot be"),
        (sweep(), {"keep_best": "mine"}, "has other files"),
        (sweep(), {"store": "s3://bucket/store"}, "the store cannot be at"),
    ]
    for wanted, settings, cause in cases:
        with pytest.raises(InputError, match=cause):
            Session(wanted, **settings)
    with pytest.raises(InputError, match="no checkpoints are given"):
        run(sweep())


def test_checkpoint_is_linked_beside_its_run_or_else_copied_with_a_warning(user, model, sweep, gate, monkeypatch):
    link = os.link

    def link_only_within(folder):
        def linking(source, target):
            if not Path(target).is_relative_to(folder):
                raise OSError(errno.EXDEV, "Invalid cross-device link")
            link(source, target)

        monkeypatch.setattr(os, "link", linking)

    with Session(sweep(gate=gate)) as session:
        link_only_within(user.folder / "math")
        hand_in(session, model, user.folder, 1)
        assert len(list((user.folder / "math" / "_evalsweep").iterdir())) == 1
        link_only_within("/nowhere")
        with pytest.warns(UserWarning, match="cannot be linked, so `submit` waits while it copies"):
            hand_in(session, model, user.folder, 2)
        gate.unlink()
    assert count_right_responses(user, *(user.folder / "proof").iterdir()) == 400
    assert not copies_left(user.folder)


def test_folder_that_is_saved_again_gives_each_future_its_own_scores_or_none(user, model, sweep, gate):
    latest = user.folder / "math" / "latest"
    with Session(sweep(gate=gate)) as session:
        hand_in(session, model, user.folder, 1)
        wait_until_held(user)
        futures = []
        for change in (2, 3):
            shutil.rmtree(latest, ignore_errors=True)
            futures.append(session.submit(tiny.copy(model, latest, change=change)))
        wait_for(lambda: run_rows(user.store)[0]["requests"]["total"] == 600)
        gate.unlink()
        older, newer = (future.result(60) for future in futures)
    assert older.status == newer.status == "complete"
    assert older.scores[0]["fingerprint"] != newer.scores[0]["fingerprint"]
    assert {row["fingerprint"] for row in user.query("scores", "-c", latest)} == {newer.scores[0]["fingerprint"]}

    with Session(sweep(settings={"tasks": ["write"]})) as session:
        os.kill(driver := run_rows(user.store)[0]["pid"], signal.SIGSTOP)
        future = session.submit(latest)
        tiny.change_weight(latest, 9)
        os.kill(driver, signal.SIGCONT)
    assert not future.result().scores and "was written again, in place" in future.result().problems[0]


def test_session_outlives_its_process_and_ends_when_cancelled(user, model, sweep, gate):
    outcomes = []
    with Session(sweep(gate=gate), on_outcome=outcomes.append) as session:
        future = hand_in(session, model, user.folder, 1)
        wait_until_held(user)
        os.kill(run_rows(user.store)[0]["pid"], signal.SIGKILL)
        assert "the session's process died" in future.result(60).problems[-1]
        gate.unlink()
        hand_in(session, model, user.folder, 2)
        wait_for(lambda: sorted(outcome.step for outcome in outcomes if outcome.scores) == [1, 2])
        user.call("cancel")
        wait_for(lambda: not user.processes())
        assert "the session was stopped" in str(wait_for(lambda: session.submit(model).exception(60)))
    assert session.close().status == "interrupted"


def test_best_is_kept_and_a_regression_is_told_from_noise(user, model):
    skills = [0.3, 0.6, 0.595, 0.4, None]
    races.scripted_run(user.folder, model, skills, 400)
    wanted = Sweep(tasks="quiz.csv", engine="scripted", engine_args={"skills": str(user.folder / "skills.json")})
    outcomes = []
    for steps in ((0, 1, 2), (3, 4)):
        with Session(wanted, keep_best="math/best", regression_margin=0) as session:
            for step in steps:
                weights = (user.folder / "math" / f"step_{step}" / "model.safetensors").read_bytes()
                future = session.submit(f"math/step_{step}")
                shutil.rmtree(f"math/step_{step}")
                outcomes.append((future.result(60), weights))
    marks = [next((row["value"] for row in outcome.scores if row["main"]), 0) for outcome, _ in outcomes]
    assert [one.is_best for one, _ in outcomes] == [True, True, marks[2] > marks[1], False, False]
    assert (user.folder / "math" / "best" / "model.safetensors").read_bytes() == outcomes[marks.index(max(marks))][1]
    *sound, worse, diverged = (outcome.regression for outcome, _ in outcomes)
    assert sound == [None] * 3 and worse.startswith("math@3 has 0.") and diverged == "math@4 has diverged"
    assert not copies_left(user.folder)


def test_sweeps_own_checkpoints_run_too_and_a_distributed_one_is_converted_from_its_copy(user, model, sweep):
    script = "import shutil, sys; shutil.copytree(sys.argv[1] + '/parts/deep', sys.argv[2], dirs_exist_ok=True)"
    (user.folder / "convert.py").write_text(script)
    saved = user.folder / "math" / "checkpoint-7"
    tiny.copy(model, saved / "parts" / "deep", change=7)
    for name in (".metadata", "__0_0.distcp"):
        (saved / name).write_bytes(b"shards")
    settings = {"checkpoints": [model], "convert": f"{sys.executable} convert.py {{src}} {{dst}}"}
    with Session(sweep(settings=settings)) as session:
        future = session.submit(saved)
        shutil.rmtree(saved)
    assert future.result().status == "complete"
    assert {row["checkpoint"] for row in session.close().scores} == {"tiny", "checkpoint-7"}
    assert not copies_left(user.folder)


def test_process_has_only_its_own_devices_and_none_of_torchruns_variables(monkeypatch):
    of_trainer = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "TORCHELASTIC_RUN_ID", "ACCELERATE_USE_FSDP"]
    for name in (*of_trainer, "OMP_NUM_THREADS", "HF_TOKEN", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "1")
    assert environment.changes(None) == dict.fromkeys([*of_trainer, "OMP_NUM_THREADS"]) | {"CUDA_VISIBLE_DEVICES": ""}
    given = [0, [6, "7"], "6, 7", range(2), "GPU-8f6e-11", "cpu", []]
    visible = [environment.changes(devices)["CUDA_VISIBLE_DEVICES"] for devices in given]
    assert visible == ["0", "6,7", "6,7", "0,1", "GPU-8f6e-11", "", ""]


@pytest.mark.vllm
def test_vllm_stays_up_and_swaps_in_each_checkpoint(user, model, sweep, monkeypatch):
    monkeypatch.setenv(fork_server.WITH_RAY, "1")
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    other = tiny.build_model(user.folder / "math" / "step-2", seed=1)
    with Session(sweep(settings={"engine": "vllm"})) as session:
        outcomes = [session.submit(checkpoint).result(600) for checkpoint in (model, other)]
    assert [(one.engines.starts, one.engines.swaps) for one in outcomes] == [(1, 0), (0, 1)]
    alone = user.run("-c", other, "-t", "choose", "--engine", "hf")
    assert values(outcomes[1].scores) == pytest.approx(values(alone["scores"]))


def judged(talks, **engine_args):
    says = {"says": str(talks.user.folder / "says.json")}
    judge = {"path": "judge", "engine": "scripted", "engine_args": says}
    return Sweep(tasks="talk.jsonl", judge=judge, engine="scripted", engine_args=says | engine_args)


def test_judge_that_fails_for_one_checkpoint_is_tried_again_for_the_next(user, talks):
    with Session(judged(talks)) as session:
        first = session.submit("run/step_1").result(60)
        (user.folder / "judge").rename("away")
        unjudged = session.submit("run/step_2").result(60)
        (user.folder / "away").rename("judge")
        last = session.submit("run/step_3").result(60)
    assert (first.requests.done, first.requests.total, first.scores[0]["judge"]) == (24, 24, "judge")
    assert unjudged.status == "incomplete" and "judge" in unjudged.problems[0] and last.status == "complete"
    again = talks.run("--steps", 1)
    assert values(again["scores"]) == values(first.scores) and again["requests"]["computed"] == 0


def test_judge_has_its_turn_though_checkpoints_keep_coming(user, talks, roomy_model):
    with Session(judged(talks, delay=0.1), max_disk=0) as session:
        futures = []
        while not any(future.done() and future.result().scores for future in futures):
            futures.append(hand_in(session, roomy_model, user.folder, len(futures) + 1))
            wait_for(lambda: run_rows(user.store)[0]["requests"]["total"] >= 24 * len(futures))
            assert len(copies_left(user.folder)) <= 8
        session.close(wait=False)


def test_submission_that_a_dying_process_never_read_is_done_by_the_next(user, model, sweep):
    outcomes = []
    with Session(sweep(), on_outcome=outcomes.append) as session:
        os.kill(driver := run_rows(user.store)[0]["pid"], signal.SIGSTOP)
        future = hand_in(session, model, user.folder, 1)
        os.kill(driver, signal.SIGKILL)
        assert future.result(60).status == "interrupted"
        wait_for(session._run.ended.done)
    assert [(outcome.step, outcome.status) for outcome in outcomes] == [(1, "complete")]
    assert not copies_left(user.folder)


def test_session_cannot_be_ended_from_its_own_callback(user, model, sweep, caplog):
    with Session(sweep(), on_outcome=lambda _: session.close()) as session:
        assert session.submit(model).result(60).status == "complete"
    assert "cannot be ended from its own callback" in caplog.text


@pytest.mark.slow
def test_session_runs_on_a_joined_clusters_gpus_and_gives_them_back(user, model, sweep, monkeypatch):
    monkeypatch.setenv(fork_server.WITH_RAY, "1")
    with ray_cluster.running() as cluster:
        raylet = cluster.add_node(1)
        for name, value in cluster.secrets.items():
            monkeypatch.setenv(name, value)
        with Session(sweep(trace=(trace := user.folder / "trace"), settings={"ray": cluster.address})) as session:
            outcomes = [hand_in(session, model, user.folder, step).result(300) for step in (1, 2)]
            engines = [psutil.Process(pid) for pid in {line["pid"] for line in read_trace(trace)}]
        wait_for(lambda: not alive(engines))
    assert [(one.status, one.engines.starts) for one in outcomes] == [("complete", 1), ("complete", 0)]
    assert {(line["raylet"], line["gpus"]) for line in read_trace(trace)} == {(raylet.pid, "0")}
    assert count_right_responses(user, *(user.folder / "proof").iterdir()) == 400


def test_session_that_also_watches_a_folder_ends_when_it_is_closed(user, model, sweep):
    first = tiny.copy(model, user.folder / "other" / "checkpoint-1", change=11)
    with Session(sweep(settings={"checkpoints": ["other"], "watch": True})) as session:
        submitted = hand_in(session, model, user.folder, 3).result(120)
        second = tiny.copy(model, user.folder / "other" / "checkpoint-2", change=12)
        wait_for(lambda: run_rows(user.store)[0]["requests"]["done"] == 600)
    assert submitted.status == session.close().status == "complete"
    assert count_right_responses(user, first, second, user.folder / "proof" / "checkpoint-3") == 600


def test_session_takes_a_revision_on_the_hub(user, model, mirror):
    script = """
import sys
from evalsweep import Session, Sweep
with Session(Sweep(tasks=["choose"], engine="scripted", include_path=sys.argv[1], data_dir=sys.argv[2])) as session:
    outcome = session.submit("tests/trained@step7").result()
print(outcome.status, outcome.step)
"""
    revision = tiny.copy(model, user.folder / "hub" / "step7")
    with hub.serving(user, [revision]):
        command = [sys.executable, "-c", script, DEFINITIONS, mirror]
        ended = subprocess.run(command, env=user.env, capture_output=True, text=True, timeout=300)
    assert ended.stdout == "complete 7\n", ended.stderr
    assert count_right_responses(user, revision) == 200
