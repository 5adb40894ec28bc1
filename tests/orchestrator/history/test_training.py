"""Tests what the store knows of a training run: its tokens, its final save, its name, and where it diverged."""

import json
import shutil

import pytest

from support import tiny
from support.past import marks, remember, write_results
from support.user import scripted

SWEEP = ("-t", "choose", "--limit", 10, *scripted())


def write_state(folder, step, **counts):
    state = {"global_step": step, "num_input_tokens_seen": 0, "total_flos": 0} | counts
    (folder / "trainer_state.json").write_text(json.dumps(state))


def trainers_run(model, folder, change=0):
    """Its final save lies in the run's own folder, and equals the last checkpoint."""
    for step in (10, 20):
        checkpoint = tiny.copy(model, folder / f"checkpoint-{step}", change=step + change)
        write_state(checkpoint, step, num_input_tokens_seen=step * 1000, total_flos=step * 1e15)
    shutil.copytree(checkpoint, folder, dirs_exist_ok=True)
    return folder


def places(user, *flags):
    rows = user.query("scores", "--metric", "acc", *flags)
    return {row["checkpoint"]: (row["step"], row["tokens"], row["flops"]) for row in rows}


def models(user, *flags):
    return {row["model"] for row in user.query("scores", *flags)}


def test_tokens_and_flops_come_from_the_trainers_state_and_outlive_it(user, model):
    user.run("-c", trainers_run(model, user.folder / "math"), *SWEEP)
    shutil.rmtree(user.folder / "math")
    last = (20, 20_000, 2e16)
    assert places(user) == {"checkpoint-10": (10, 10_000, 1e16), "checkpoint-20": last, "math": last}
    assert "at 2e+16 FLOPs" in user.call("scores", "--plot", "--x", "flops").stdout
    assert user.query("sql", "SELECT max(tokens) AS most FROM scores") == [{"most": 20_000}]


def test_tokens_come_from_a_name_or_a_flag_and_are_otherwise_unknown(user, model):
    tiny.copy(model, user.folder / "named" / "step5-tokens4B")
    write_state(tiny.copy(model, user.folder / "plain" / "step_7"), 7)
    user.run("-c", "named", "-c", "plain", *SWEEP)
    assert places(user)["step_7"] == (7, None, None)
    assert "--tokens-per-step" in user.call("scores", "-m", "plain", "--x", "tokens", status=2).stderr
    assert user.run("-c", "plain", "--tokens-per-step", "2k", *SWEEP)["requests"]["computed"] == 0
    named, plain = places(user).values()
    assert (named[1], plain[1]) == (4 * 10**9, 14_000)
    assert named[2] / named[1] == plain[2] / plain[1] > 6 * 200_000
    assert "4194304 or 4M" in user.refused("-c", "plain", "--tokens-per-step", "lots", *SWEEP)


@pytest.mark.parametrize("has_state", [True, False])
def test_final_save_is_ranked_once_and_is_never_logged_at_step_0(user, model, has_state):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = trainers_run(model, user.folder / "math")
    if not has_state:
        (run / "trainer_state.json").unlink()
    user.run("-c", run, *SWEEP, "--log-to", "tensorboard:tb", "--log-metric", "answer_bpb")
    assert {row["name"] for row in user.query("best")} == {"math@10", "math@20"}
    assert [(row["a"], row["b"]) for row in user.query("compare", "math@20", "--against", "best")] == [
        ("math@10", "math@20")
    ]
    steps = {}
    for folder in (user.folder / "tb").iterdir():
        events = EventAccumulator(str(folder)).Reload()
        (tag,) = (tag for tag in events.Tags()["scalars"] if tag.startswith("choose/answer_bpb"))
        steps[folder.name.split()[0]] = [event.step for event in events.Scalars(tag)]
    assert steps == {"math": [10, 20], "math@final": [20]}


def test_final_save_that_was_stored_without_a_step_gets_it_from_a_rerun(user, model):
    run = trainers_run(model, user.folder / "math")
    (run / "trainer_state.json").unlink()
    user.run("-c", run, *SWEEP)
    write_state(run, 20)
    assert user.run("-c", run, *SWEEP)["requests"]["computed"] == 0
    assert places(user)["math"][0] == 20


def test_comparison_of_two_runs_names_says_that_it_takes_their_final_saves(user, model):
    user.run("-c", trainers_run(model, user.folder / "a"), "-c", trainers_run(model, user.folder / "b", 1), *SWEEP)
    done = user.call("compare", "a", "b")
    assert "A is a, B is b" in done.stdout and "final saves of a and b. --along step" in done.stderr
    assert [row["b"] for row in user.query("compare", "a", "b", "--along", "flops")] == ["b@10", "b@20"]


def test_new_name_holds_through_a_rerun_a_new_checkpoint_and_a_rebuild(user, model):
    run = trainers_run(model, user.folder / "math")
    user.run("-c", run, *SWEEP)
    before = places(user)
    user.call("rename", "math", "baseline")
    assert list(places(user, "-m", "baseline").values()) == sorted(before.values())
    shutil.rmtree(run / "checkpoint-10")
    tiny.copy(model, run / "checkpoint-30", change=30)
    assert user.run("-c", run, *SWEEP)["requests"]["computed"] == 40
    assert models(user, "--all") == {"baseline"}
    for file in user.store.glob("results.db*"):
        file.unlink()
    user.call("doctor", "--rebuild")
    assert set(places(user, "-m", "baseline")) == {"baseline", *(f"checkpoint-{step}" for step in (10, 20, 30))}
    user.run("-c", tiny.copy(model, user.folder / "other" / "math" / "step_1").parent, *SWEEP)
    assert models(user) == {"baseline", "math"}


def test_rename_refuses_to_mix_two_models_and_an_import_follows_it(user):
    for name in ("a/step_1", "b/step_1", "c/step_2"):
        remember(user, f"/runs/{name}", {"sums": marks(2, 2)})
    assert "both have step_1" in user.call("rename", "a", "b", "--merge", status=2).stderr
    assert "--merge" in user.call("rename", "a", "c", status=2).stderr
    assert "The models are a, b, c" in user.call("rename", "x", "y", status=2).stderr
    user.call("rename", "a", "c", "--merge")
    assert "0 result(s) added" in user.call("import", "past").stderr
    assert models(user) == {"b", "c"}


def test_import_gives_its_model_to_a_store_and_to_a_file_that_it_has_had(user):
    file = write_results(user.folder / "past", "/runs/math-old/final", {"sums": marks(2, 2)})
    user.call("import", file)
    user.call("import", user.store, "--model", "theirs", "--store", "mine")
    assert models(user, "--store", "mine") == {"theirs"}
    user.call("import", file, "--model", "math")
    assert models(user) == {"math-old", "math"}
    assert (
        "--model gives one name" in user.call("import", user.store, "--model", "x", "--store", "mine", status=2).stderr
    )


def test_checkpoint_with_nan_weights_is_shown_as_diverged_until_it_is_mended(user, model):
    _, broken = tiny.training_run(model, user.folder / "math", (1, 2))
    weights = broken / "model.safetensors"
    sound = weights.read_bytes()
    weights.write_bytes(sound[:-4] + b"\0\0\xc0\x7f")
    arguments = ("-c", "math", "-t", "exam", "--engine", "hf")
    (problem,) = user.run(*arguments, status=1)["problems"]
    assert "math@2 has diverged" in problem and "again" not in problem
    user.call("suite", "core", "-t", "choose,judge")
    for flags in ((), ("-t", "core"), ("-t", "choose", "--metric", "answer_bpb")):
        assert user.call("scores", *flags, "--format", "md").stdout.splitlines()[3] == "| math@2 | diverged |"
    assert {row["step"] for row in user.query("scores")} == {1}
    assert "math@2 has diverged" in user.call("compare", "math@1", "math@2", status=2).stderr
    assert "diverged" in user.call("best").stderr
    assert (
        "diverged" in user.call("compare", "math", "math", "--along", "step", "--fail-on-regression", status=1).stderr
    )
    weights.write_bytes(sound)
    user.run(*arguments)
    assert "diverged" not in user.call("scores").stdout
