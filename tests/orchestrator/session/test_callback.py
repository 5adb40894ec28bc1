"""`EvalCallback` on a real `Trainer`: alone, under torchrun, killed and resumed. The examples run here too."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from evalsweep import EvalCallback, InputError
from support import fork_server, offline_wandb
from support.user import DEFINITIONS, ROOT, SUPPORT, count_right_responses, read_trace, values, wait_for

# torchrun's store listens on every interface, so it gets a network of its own, which has only loopback.
ON_LOOPBACK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.fixture
def evaluation(mirror):
    return {"tasks": ["choose"], "engine": "scripted", "include_path": str(DEFINITIONS), "data_dir": str(mirror)}


@pytest.fixture
def regressing(user):
    """The scripted engine is best at step 4, and much worse from step 6 on."""
    rows = (f"Is it {number}?,yes,no,A\n" for number in range(300))
    (user.folder / "quiz.csv").write_text("question,A,B,answer\n" + "".join(rows))
    settings = {"tasks": "quiz.csv", "engine": "scripted", "engine_args": {"skills": str(user.folder / "skills.json")}}
    settings |= {"stop_after_regressions": 2, "keep_best": True}
    skills = [0.5, 0.7, *[0.3] * 8]
    return {"evaluation": settings, "skills": skills, "is_slow": True, "arguments": {"max_steps": 20}}


@pytest.fixture
def torchrun():
    if not shutil.which("unshare") or subprocess.run([*ON_LOOPBACK, "true"], capture_output=True).returncode:
        pytest.skip("needs `unshare` and `ip`, to keep torchrun on loopback")
    return [*ON_LOOPBACK, sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]


def script(user, *command, status=0):
    env = user.env | {"PYTHONPATH": fork_server.python_path(SUPPORT / "plugins", SUPPORT.parent)}
    env |= {"GLOO_SOCKET_IFNAME": "lo"}
    # A pipe would stay open for as long as any process that the script has left behind.
    with (log := user.folder / "output").open("w") as output:
        ended = subprocess.run(list(map(str, command)), env=env, stdout=output, stderr=output, timeout=600)
    assert ended.returncode == status, log.read_text()
    return log.read_text()


def tracked(user, name="eval_choose/acc"):
    return {line["step"]: line[name] for line in read_trace(user.folder / "tracked")}


def stored(user, *flags):
    return {row["step"]: row["value"] for row in user.query("scores", "--metric", "acc", *flags)}


def test_every_rotated_checkpoint_reaches_the_trackers_at_its_own_step(user, model, evaluation, monkeypatch, capsys):
    from mlflow import MlflowClient, end_run
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from support.training import train

    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", "board")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{user.folder}/mlflow.db")
    try:
        trainer = train(model, evaluation | {"engine": "hf"}, arguments={"report_to": ["tensorboard", "mlflow"]})
    finally:
        end_run()  # At exit it would end it in a new database, in the working folder.
    assert [path.name for path in (user.folder / "math").glob("[c_.]*")] == ["checkpoint-6"]
    alone = user.run("-c", "proof", "-t", "choose", "--engine", "hf", "--store", "other")
    assert values(user.query("scores"), "step", "fingerprint") == values(alone["scores"], "step", "fingerprint")
    assert tracked(user) == (expected := stored(user)) and sorted(expected) == [2, 4, 6]
    assert {
        line["step"]: line[name] for line in trainer.state.log_history if (name := "eval_choose/acc") in line
    } == expected
    assert (
        sorted(trainer.evaluation.outcomes) == [2, 4, 6]
        and "evalsweep: step 4: choose acc 0." in capsys.readouterr().err
    )
    shown = {}
    for event in EventAccumulator("board").Reload().Scalars("eval/choose/acc"):
        shown = {step: value for step, value in shown.items() if step < event.step} | {event.step: event.value}
    assert shown == pytest.approx(expected)
    (run,) = (client := MlflowClient(uri)).search_runs(["0"])
    assert {
        point.step: point.value for point in client.get_metric_history(run.info.run_id, "eval_choose/acc")
    } == expected


def test_tensorboard_gets_the_later_points_again_after_a_late_one():
    from evalsweep.orchestrator.session.late_scores import LateScores

    class TensorBoardCallback(list):
        def on_log(self, args, state, control, logs):
            self.append(state.global_step)

    class Other(list):
        on_log = TensorBoardCallback.on_log

    scores = LateScores(SimpleNamespace(callbacks=(callbacks := [TensorBoardCallback(), Other()])))
    state = SimpleNamespace(global_step=9, log_history=[])
    for step in (2, 6, 4, 4):
        row = {"task": "choose", "metric": "acc", "filter": "none", "options": {}, "value": 0.5}
        scores.log(step, [row], None, state, None, {})
    assert callbacks == [[2, 6, 4, 6], [2, 6, 4]] and state.global_step == 9


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({"tasks": ["chose"]}, "Did you mean choose"),
        ({"engine_args": {"delete_on_load": True}}, "checkpoint-6"),
        ({"store": __file__}, __file__),
        ({"data_dir": "nowhere"}, "nowhere"),
    ],
)
def test_failing_evaluation_never_fails_the_training(user, model, evaluation, caplog, fault, said):
    from support.training import train

    assert train(model, evaluation | fault).state.global_step == 6
    assert said in caplog.text and not user.processes()
    with pytest.raises(InputError, match="Did you mean fewshot"):
        EvalCallback(tasks=["choose"], fewshots=5)


def test_training_stops_after_two_regressions_and_the_best_is_kept(user, model, regressing, caplog):
    from support.training import train

    assert train(model, **regressing).state.global_step == 9
    assert "stopping the training, since math@6 has 0." in caplog.text
    kept, best = (user.folder / path / "model.safetensors" for path in ("math/best", "proof/checkpoint-4"))
    assert kept.read_bytes() == best.read_bytes() and not (user.folder / "math" / "checkpoint-4").exists()


def test_training_afresh_in_the_same_folder_is_not_held_against_the_earlier_one(user, model, regressing):
    from support.training import train

    earlier = regressing | {"arguments": {"max_steps": 4, "output_dir": "proof/../math"}, "skills": [0.9, 0.9]}
    (user.folder / "proof").mkdir()
    assert sorted(train(model, **earlier).evaluation.outcomes) == [2, 4]
    shutil.rmtree(user.folder / "math" / "checkpoint-4")
    later = regressing | {"arguments": {"max_steps": 16, "save_steps": 5}, "skills": [0.3] * 8}
    trainer = train(model, **later)
    assert trainer.state.global_step == 16 and not any(one.regression for one in trainer.evaluation.outcomes.values())
    assert json.loads((user.folder / "math" / "best" / "evalsweep-best.json").read_text())["step"] >= 5


def test_training_ends_in_time_while_the_last_scores_go_on(user, model, evaluation, gate, caplog):
    from support.training import train

    trainer = train(model, evaluation | {"engine_args": {"gate": str(gate)}, "wait_at_end": 0.1})
    assert "the last scores will reach only the store" in caplog.text
    gate.unlink()
    trainer.evaluation._session.close()
    assert sorted(stored(user)) == [2, 4, 6]


@pytest.mark.slow
def test_both_of_torchruns_processes_stop_together_and_one_submits(user, model, regressing, torchrun):
    script(user, *torchrun, "-m", "support.training", json.dumps({"model": str(model), **regressing}))
    assert [(user.folder / f"ended-{rank}").read_text() for rank in (0, 1)] == ["9", "9"]
    assert [run["state"] for run in user.query("status")] == ["complete"]
    assert [(line["step"], line["rank"]) for line in read_trace(user.folder / "tracked")] == [
        (2, 0),
        (4, 0),
        (6, 0),
        (8, 0),
    ]
    wait_for(lambda: not user.processes(), 15)


@pytest.mark.slow
def test_killed_trainer_leaves_no_process_and_its_resumption_has_every_step(user, model, evaluation, gate):
    from support.training import train

    evaluation["engine_args"] = {"gate": str(gate), "trace": str(user.folder / "trace")}
    dying = {"model": str(model), "evaluation": evaluation, "dies_at": 5, "arguments": {"dataloader_num_workers": 1}}
    script(user, sys.executable, "-m", "support.training", json.dumps(dying), status=-9)
    wait_for(lambda: not user.processes(), 30)
    assert [run["state"] for run in user.query("status")] == ["interrupted"]
    gate.unlink()
    train(model, evaluation, resume=True)
    assert (
        count_right_responses(user, *(user.folder / "proof").iterdir()) == 600 == len(read_trace(user.folder / "trace"))
    )
    assert tracked(user) == stored(user) and len(read_trace(user.folder / "tracked")) == 3

    (user.folder / "tracked").unlink()
    history = train(model, evaluation, resume=True, arguments={"max_steps": 8}).state.log_history
    assert sorted(line["step"] for line in history if "eval_choose/acc" in line) == [2, 4, 6, 8]


@pytest.mark.slow
def test_trls_trainers_get_the_scores_of_a_run_and_wandb_has_them_by_step(user, model, evaluation):
    user.env |= offline_wandb.environment(user.folder)
    script(user, sys.executable, "-m", "support.trl_training", model, json.dumps(evaluation))
    alone = user.run("-c", "proof/*", "-t", "choose", "--engine", "scripted", "--store", "other")["scores"]
    assert len({row["fingerprint"] for row in alone}) == 6
    assert values(user.query("scores"), "model", "step", "fingerprint") == values(alone, "model", "step", "fingerprint")
    points = offline_wandb.curves(user.folder, "train/global_step")["eval/choose/acc"]
    assert sorted(points) == sorted(stored(user, "--model", "sft").items())


@pytest.mark.slow
def test_trainer_example_runs_under_torchrun(user, model, torchrun):
    flags = ["--model", model, "--output_dir", "sums", "--use_cpu"]
    output = script(user, *torchrun, ROOT / "examples" / "training" / "trainer.py", *flags)
    assert set(stored(user)) == {10, 20, 30} and "evalsweep: step 10: " in output
    assert (user.folder / "sums" / "best" / "model.safetensors").exists()


@pytest.mark.slow
def test_loop_example_runs(user, model):
    example = ROOT / "examples" / "training" / "loop.py"
    output = script(user, sys.executable, example, model)
    assert {row["step"] for row in user.query("scores")} == {10, 20, 30} and "20 {'demo_sums': " in output
