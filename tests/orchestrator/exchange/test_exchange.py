"""Tests `import` and `export`, and the trackers with their real clients."""

import csv
import json
import shutil

import pyarrow.parquet as pq
import pytest

from evalsweep.orchestrator import Store
from support import offline_wandb
from support.past import marks, remember, take, write_results
from support.user import User, scripted, values


@pytest.fixture
def newcomer(tmp_path):
    return User(tmp_path, None)


def test_other_tools_real_files_are_imported_once(newcomer, shared_data):
    folder = shared_data / "results-of-other-tools"
    first = newcomer.query("import", folder, "--tag", "old")
    assert [(row["source"], row["added"]) for row in first] == [
        ("lighteval", 2),
        ("lm-eval 0.3", 87),
        ("lm-eval 0.4", 17),
        ("lm-eval 0.4.9.2", 2),
    ]
    rows = newcomer.query("scores")
    assert all(row["source"] and row["tags"] == ["old"] for row in rows)
    imported = {
        (row["source"], row["task"], row["metric"], row["filter"]): (row["value"], row["stderr"]) for row in rows
    }
    for row in first[1:]:
        for task, entry in json.loads((folder / row["path"]).read_text())["results"].items():
            for key in (key for key, value in entry.items() if "_stderr" not in key and isinstance(value, float)):
                metric, comma, name = key.partition(",")
                stderr = entry.get(f"{metric}_stderr{comma}{name}")
                assert imported[row["source"], task, metric, name or "none"] == (
                    entry[key],
                    None if stderr == "N/A" else stderr,
                )
    assert {row["step"] for row in rows if row["source"] == "lm-eval 0.3"} == {143000}
    logged = json.loads(next(folder.glob("*/samples_*")).read_text().splitlines()[0])
    assert newcomer.query("samples")[0]["responses"] == logged["resps"][0]
    assert sum(row["added"] for row in newcomer.query("import", folder)) == 0 and newcomer.query("scores") == rows


def test_rulers_minus_one_is_dropped(newcomer):
    entry = {"4096,none": -1, "4096_stderr,none": "N/A", "8192,none": 0.75, "8192_stderr,none": "N/A"}
    groups = {"results": {"niah_single_1": entry, "ruler": entry}, "group_subtasks": {"ruler": ["niah_single_1"]}}
    take(newcomer, write_results(newcomer.folder, "org/name", {}, **groups))
    scores = [(row["task"], row["length"], row["value"]) for row in newcomer.query("scores")]
    assert scores == [("niah_single_1", 8192, 0.75), ("ruler", 8192, 0.75)]


def test_bad_files_do_not_stop_the_rest(newcomer):
    folder = newcomer.folder / "old"
    good = write_results(
        folder, "org/name", {"sums": marks(1, 1)}, config={"model_args": "pretrained=a/b,token=hunter2"}
    )
    (folder / "results_a_cut.json").write_text(good.read_text()[:50])
    (folder / "results_b_odd.json").write_text(
        json.dumps({"results": {"sums": 3}, "config": {"model_args": "pretrained=x"}})
    )
    (folder / "config.json").write_text("{}")
    samples = next(folder.glob("samples_*"))
    whole = samples.read_text()
    samples.write_text(whole[:-20])
    errors = newcomer.call("import", folder, status=1).stderr
    assert errors.count("error:") == 3 and "1 result(s) added" in errors
    samples.write_text(whole)
    newcomer.call("import", good)
    assert len(newcomer.query("scores")) == 1 and len(newcomer.query("samples")) == 2
    assert not any(b"hunter2" in file.read_bytes() for file in newcomer.store.rglob("*") if file.is_file())
    assert "does not exist" in newcomer.call("import", "typo", "--store", "other", status=2).stderr
    assert not (newcomer.folder / "other").exists()


def test_two_runs_or_settings_never_become_one_series(newcomer):
    for run in ("a", "b"):
        write_results(newcomer.folder / run, f"/exp/{run}/sft/checkpoint-100", {"sums": marks(1, 1)})
    assert "would both be sft" in newcomer.call("import", "a", "b", status=1).stderr
    assert "would both be x" in newcomer.call("import", "a", "b", "--model", "x", "--store", "other", status=1).stderr
    arguments = {
        "pretrained": "/exp/a/sft/checkpoint-100",
        "kv_cache_dtype": "fp8",
        "extra": {"Authorization": "hunter2"},
    }
    remember(newcomer, "", {"sums": marks(1, 1)}, config={"model_args": arguments})
    assert len({row["engine_key"] for row in newcomer.query("scores")}) == 2
    assert not any(b"hunter2" in file.read_bytes() for file in newcomer.store.rglob("*") if file.is_file())


def test_samples_can_be_completed_and_a_merge_does_not_hide_them(newcomer):
    folder = write_results(newcomer.folder / "old", "org/name", {"sums": marks(2, 2)}, answer="half \ud83d").parent
    samples = next(folder.glob("samples_*"))
    whole = samples.read_text()
    samples.unlink()
    newcomer.call("import", folder, "--store", "bare")
    samples.write_text(whole.splitlines()[0])
    assert "only 1 of the task's 4 samples" in newcomer.call("import", folder).stderr
    samples.write_text(whole)
    newcomer.call("import", folder, "bare")
    assert [row["responses"] for row in newcomer.query("samples", "--wrong")] == [["half ? 0"]] * 2


def test_early_files_groups_are_found_by_their_aliases(newcomer):
    aliases = {"all": "all", "part": " - part", "one": "  - one", "two": " - two", "apart": "apart"}
    entries = {name: {"alias": alias, "acc,none": 0.5} for name, alias in aliases.items()}
    remember(newcomer, "org/name", {}, results=entries)
    assert newcomer.query("best")[0]["tasks"] == ["all: acc", "apart: acc"]


def test_lm_eval_export_comes_back_the_same_but_lets_no_run_skip_work(finished, user):
    arguments, outcome, first = finished
    user.call("export", "--store", first.store, "--format", "lm-eval", "--samples", "-o", "files")
    user.call("import", "files")
    rows = user.query("scores")
    assert values(rows, "model", "step", "stderr", "n") == values(outcome["scores"], "model", "step", "stderr", "n")
    original, imported = (Store(store).compare("math@20", "math@100") for store in (first.store, user.store))
    assert original.select(["p", "fixed"]) == imported.select(["p", "fixed"])
    assert user.run(*arguments, "--dry-run")["requests"]["pending"] == outcome["requests"]["computed"]


def test_merged_store_brings_its_samples_and_is_reused(finished, user):
    arguments, outcome, first = finished
    other = shutil.copytree(first.store, user.folder / "other")
    for expected in ((12, 0), (0, 12)):
        assert [(row["added"], row["known"]) for row in user.query("import", other)] == [expected]
    shutil.rmtree(other)
    assert user.query("scores") == outcome["scores"] and user.query("samples") == first.query("samples")
    assert user.run(*arguments)["requests"]["computed"] == 0


def test_exported_files_hold_the_scores_and_no_formula(newcomer):
    remember(newcomer, "/runs/math/step_5", {"sums": marks(1, 2)}, answer="=HYPERLINK(é)")
    for name in ("a.csv", "a.json", "a.parquet"):
        newcomer.call("export", "-o", name)
    newcomer.call("export", "-o", "samples.csv", "--samples")
    assert json.loads((newcomer.folder / "a.json").read_text()) == newcomer.query("scores")
    assert pq.read_table(newcomer.folder / "a.parquet") == Store(newcomer.store).scores()
    (score,), samples = (
        list(csv.DictReader((newcomer.folder / name).open(encoding="utf-8-sig"))) for name in ("a.csv", "samples.csv")
    )
    assert (score["model"], float(score["value"])) == ("math", 1 / 3)
    assert len(samples) == 3 and not any(cell.startswith("=") for row in samples for cell in row.values())
    assert "is a folder" in newcomer.call("export", "-o", ".", "--format", "csv", status=2).stderr
    (newcomer.folder / "link.csv").symlink_to("a.csv")
    newcomer.call("export", "-o", "link.csv")
    assert (newcomer.folder / "link.csv").is_symlink()
    assert "no format 'xlsx'" in newcomer.call("export", "-o", "a.xlsx", status=2).stderr


def read_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (run,) = folder.iterdir()
    events = EventAccumulator(str(run)).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def read_mlflow(uri):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("evalsweep").experiment_id])
    history = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
    return {name: sorted((point.step, point.value) for point in points) for name, points in history.items()}


def curve(curves, task):
    (points,) = (points for name, points in curves.items() if name.startswith(f"{task}/acc "))
    return [(step, round(value, 6)) for step, value in points]


def test_trackers_get_each_curve_by_step(newcomer):
    for step, right in ((30, 3), (10, 1)):
        remember(newcomer, f"/runs/math/step_{step}", {"sums": marks(right, 4 - right)})
    newcomer.env |= offline_wandb.environment(newcomer.folder)
    uri = f"sqlite:///{newcomer.folder}/mlflow.db"
    newcomer.call("export", "--to", "tensorboard:tb", "--to", f"mlflow:{uri}", "--to", "wandb:sweeps")
    assert curve(offline_wandb.curves(newcomer.folder), "sums") == [(10, 0.25), (30, 0.75)]
    remember(newcomer, "/runs/math/step_20", {"sums": marks(2, 2)})
    newcomer.call("export", "--to", "tensorboard:tb", "--to", f"mlflow:{uri}", "--steps", "15:")
    for curves in (read_tensorboard(newcomer.folder / "tb"), read_mlflow(uri)):
        assert curve(curves, "sums") == [(10, 0.25), (20, 0.5), (30, 0.75)]


def test_run_tags_and_logs_its_results_and_outlives_a_failing_tracker(user, finished):
    (user.folder / "file").touch()
    trackers = ("--log-to", "tensorboard:tb", "--log-to", "tensorboard:file/tb")
    arguments = ("-c", finished[0][1], "-t", "choose", *scripted(), "--tag", "nightly", *trackers, "--json")
    done = user.call("run", *user.data, *arguments)
    rows = [row for row in json.loads(done.stdout)["scores"] if row["metric"] == "acc"]
    assert curve(read_tensorboard(user.folder / "tb"), "choose") == [(row["step"], row["value"]) for row in rows]
    assert "notice: tensorboard:file/tb failed" in done.stderr and len(user.query("scores", "--tag", "night*")) == 4
    assert "failed" in user.call("export", "--to", "tensorboard:file/tb", status=1).stderr
    assert "name a tracker as" in user.refused("-c", "x", "-t", "choose", "--log-to", "comet").lower()
