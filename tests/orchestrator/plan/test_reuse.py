"""What is computed again, and what is not."""

import os
import shutil
import time

import pytest

from support import tiny
from support.user import DEFINITIONS, values

SCRIPTED = ("--engine", "scripted")


def forbid_heavy_imports(user):
    for name in ("ray", "torch", "transformers", "datasets", "vllm", "alembic"):
        (user.folder / "forbidden").mkdir(exist_ok=True)
        (user.folder / "forbidden" / f"{name}.py").write_text("raise SystemExit('a heavy library was imported')")
    user.env["PYTHONPATH"] += f"{os.pathsep}{user.folder / 'forbidden'}"


def test_first_run_loads_each_checkpoint_once_and_shares_requests_between_tasks(finished):
    _, outcome, _ = finished
    assert outcome["status"] == "complete"
    assert outcome["engines"] == {"starts": 1, "swaps": 1}
    # 50 samples of 4 + 1 + 2 + 4 requests. `judge` asks the same two questions without context of every sample.
    assert outcome["requests"] == {"total": 1100, "computed": 904, "reused": 196, "failed": 0, "pending": 0}


def test_rerun_starts_neither_ray_nor_an_engine(finished, returning):
    arguments, first, _ = finished
    forbid_heavy_imports(returning)
    logs = sorted(returning.store.glob("logs/*"))
    again = returning.run(*arguments)
    assert (again["requests"]["computed"], again["requests"]["reused"]) == (0, 1100)
    assert again["engines"] == {"starts": 0, "swaps": 0}
    assert again["scores"] == first["scores"]
    assert sorted(returning.store.glob("logs/*")) == logs, "a helper process was started"


def test_copied_checkpoint_is_not_evaluated_again(finished, returning, model):
    copy = tiny.copy(model, returning.folder / "shipped" / "step_7")
    (copy / "optimizer.pt").write_bytes(b"state")
    forbid_heavy_imports(returning)
    outcome = returning.run("-c", copy, "-t", "choose,write,exam", "--engine", "hf")
    assert outcome["requests"]["computed"] == 0
    assert values(outcome["scores"]) == values(row for row in finished[1]["scores"] if row["step"] == 20)
    assert {(row["model"], row["step"]) for row in returning.query("scores", "--model", "shipped")} == {("shipped", 7)}
    assert len(returning.query("samples", "--model", "shipped", "--task", "choose")) == 50


def test_copies_within_one_sweep_are_computed_once(user, model):
    for step in (1, 2, 3):
        tiny.copy(model, user.folder / "run" / f"checkpoint-{step}")
    arguments = ("-c", "run", "-t", "choose", "--workers", 2, *SCRIPTED)
    assert user.run(*arguments, "--dry-run")["requests"]["pending"] == 200
    outcome = user.run(*arguments)
    assert (outcome["requests"]["computed"], outcome["requests"]["reused"]) == (200, 400)
    assert {row["step"] for row in outcome["scores"]} == {1, 2, 3}


def test_one_changed_weight_computes_everything_and_both_results_stay(user, model):
    weights = tiny.copy(model, user.folder / "live") / "model.safetensors"
    time.sleep(2.1)  # Old enough for its digest to be remembered.
    arguments = ("-c", "live", "-t", "choose", *SCRIPTED)
    first = user.run(*arguments)
    before = weights.stat()
    tiny.change_weight(weights.parent)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))

    (planned,) = user.run(*arguments, "--dry-run")["plan"]
    assert (planned["pending"], planned["changed"]) == (200, ["fingerprint (model.safetensors)"])
    second = user.run(*arguments)
    assert second["requests"]["computed"] == 200
    old, new = first["scores"][0]["fingerprint"], second["scores"][0]["fingerprint"]
    assert {row["fingerprint"]: row["superseded"] for row in user.query("scores", "--all")} == {old: True, new: False}
    assert f"files changed ({new[:6]})" in user.call("scores", "--long").stdout

    tiny.change_weight(weights.parent)
    assert user.run(*arguments)["requests"]["computed"] == 0
    assert {row["fingerprint"] for row in user.query("scores")} == {old}


def planned(user, model, cases, **defaults):
    """One dry run over all cases, each a checkpoint entry of its own. Each case's plan, by task."""
    entries = [{"path": model, "model": name, **settings} for name, settings in cases.items()]
    sweep = user.write_sweep(checkpoints=entries, tasks=["choose", "write"], engine="hf", **defaults)
    plan = user.run(sweep, "--dry-run")["plan"]
    return {name: {row["task"]: row for row in plan if row["model"] == name} for name in cases}


def test_each_setting_that_changes_answers_misses(returning, model):
    both, generation = {"choose", "write"}, {"write"}
    cases = {
        "dtype": ({"engine_args": {"dtype": "bfloat16"}}, both),
        "bos": ({"engine_args": {"add_bos_token": False}}, both),
        "attention": ({"engine_args": {"attn_implementation": "eager"}}, both),
        "engine": ({"engine": "vllm"}, both),
        "fewshot": ({"fewshot": 1}, both),
        "chat": ({"chat": True}, both),
        "system": ({"system": "Be brief."}, both),
        "budget": ({"gen": {"max_tokens": 5}}, generation),
        "stop": ({"gen": {"until": "."}}, generation),
        "penalty": ({"gen": {"repetition_penalty": 1.1}}, generation),
        "temperature": ({"gen": {"temperature": 0.5}}, generation),
        "seed": ({"gen": {"temperature": 0.5}, "seed": 7}, generation),
        "top_p": ({"gen": {"temperature": 0.5, "top_p": 0.9}}, generation),
        "shrunk": ({"engine_args": {"max_model_len": 20}}, generation),
    }
    plans = planned(returning, model, {name: settings for name, (settings, _) in cases.items()})
    for name, (_, missing) in cases.items():
        assert {task for task, row in plans[name].items() if row["state"] == "pending"} == missing, name
        assert plans[name]["write"]["pending"] == 50, name


def test_settings_that_change_no_answer_hit(returning, model):
    cases = {
        "dtype": {"engine_args": {"dtype": "float32"}},
        "bos": {"engine_args": {"add_bos_token": True}},
        "defaults": {"engine_args": {"attn_implementation": "sdpa", "dtype": "auto"}, "fewshot": 0, "chat": False},
        "batches": {"engine_args": {"max_num_seqs": 3, "device": "cpu"}},
        "small-window": {"engine_args": {"max_model_len": 64}},
        "large-window": {"engine_args": {"max_model_len": 2048}},
        "truncate": {"truncate": "left"},
        "greedy": {"gen": {"temperature": 0, "top_p": 0.5, "max_new_tokens": 12}, "seed": 7},
        "all-samples": {"limit": 1000},
    }
    for name, plan in planned(returning, model, cases, workers=2).items():
        assert [row["state"] for row in plan.values()] == ["stored", "stored"], name


def test_dry_run_names_the_key_that_changed_and_stores_no_run(finished, returning):
    arguments = ("-c", finished[0][1] / "checkpoint-20", "-t", "choose", "--engine", "hf", "--dry-run")
    table = returning.call("run", *returning.data, *arguments, "--engine-arg", "dtype=half", "--limit", 10).stdout
    assert "engine key (dtype: float32 -> float16); task hash (limit: unset -> 10)" in table
    assert "40 of 40" in table
    assert len(returning.query("status")) == 1


def test_raising_the_limit_computes_only_the_new_samples_and_force_supersedes(user, model):
    arguments = ("-c", model, "-t", "choose", *SCRIPTED)
    assert user.run(*arguments, "--limit", 10)["requests"]["computed"] == 40
    more = user.run(*arguments, "--limit", 20)
    assert (more["requests"]["computed"], more["requests"]["reused"]) == (40, 40)
    forced = user.run(*arguments, "--limit", 10, "--force")
    assert (forced["requests"]["computed"], forced["requests"]["reused"]) == (40, 0)
    rows = user.query("scores", "--metric", "acc", "--all")
    assert [(row["limit"], row["superseded"]) for row in rows] == [(10, True), (20, False), (10, False)]


def test_shuffled_choices_are_scored_in_the_order_that_the_model_saw(user, model):
    outcome = user.run("-c", model, "-t", "shuffle", *SCRIPTED)
    marks = []
    for sample in user.query("samples"):
        options = [line[3:] for line in sample["prompt"].splitlines()[1:5]]
        chosen = options[sample["responses"].index(max(sample["responses"]))]
        marks.append(float(int(chosen) == sample["doc"]["a"] + sample["doc"]["b"]))
        assert sample["metrics"]["acc"] == marks[-1]
    assert 0 < sum(marks) < 50
    assert values(outcome["scores"])["shuffle", "acc", "none"] == pytest.approx(sum(marks) / 50)


@pytest.mark.slow
def test_edits_to_a_task_are_noticed_and_its_location_is_not(returning, model, mirror):
    definitions = shutil.copytree(DEFINITIONS, returning.folder / "definitions")
    data = shutil.copytree(mirror, returning.folder / "data")
    returning.data = ["--include-path", definitions, "--data-dir", data]
    arguments = ("-c", model, "--model", "moved", "-t", "choose", "--engine", "hf")
    first = returning.run(*arguments)
    assert (first["requests"]["computed"], first["engines"]["starts"]) == (0, 0)

    with (definitions / "choose.yaml").open("a") as definition:
        definition.write("metric_list: [{metric: acc_bytes}]\n")
    rescored = returning.run(*arguments)
    assert (rescored["requests"]["computed"], rescored["engines"]["starts"]) == (0, 0)
    assert [row["metric"] for row in rescored["scores"]] == ["acc_bytes"]

    with (data / "tests/sums/default/test.jsonl").open("a") as rows:
        rows.write('{"a": 77, "b": 5}\n')
    (plan,) = returning.run(*arguments, "--dry-run")["plan"]
    assert (plan["pending"], plan["requests"], plan["changed"]) == (4, 204, ["task hash (its data)"])


@pytest.mark.slow
def test_whatever_a_tasks_own_code_uses_is_noticed(user, model):
    import pyarrow as pa
    import pyarrow.parquet as pq

    user.env.pop("PYTHONDONTWRITEBYTECODE", None)
    user.env["PYTHONPATH"] += f"{os.pathsep}{user.folder}"
    (user.folder / "library").mkdir()
    files = {
        "native.py": "import datasets, pyarrow.parquet as pq\n"
        "def load(**_):\n    return {'test': datasets.Dataset(pq.read_table('rows.parquet'))}\n",
        "native.yaml": "task: native\ncustom_dataset: !function native.load\ntest_split: test\n"
        "output_type: loglikelihood_rolling\ndoc_to_text: ''\ndoc_to_target: text\n",
        "imports.py": "from library.marks import score\n",
        "reads.py": "import pathlib\nKEY = pathlib.Path(__file__).with_name('key.txt').read_text()\nscore = print\n",
    }
    for name in ("imports", "reads"):
        files[f"{name}.yaml"] = (
            f"include: {DEFINITIONS / 'choose.yaml'}\ntask: {name}\nprocess_results: !function {name}.score\n"
        )
    for name, text in files.items():
        (user.folder / name).write_text(text)
    hashes = set()
    for version in ("1", "22"):
        pq.write_table(pa.table({"text": [version]}), user.folder / "rows.parquet")
        (user.folder / "library" / "marks.py").write_text(f"def score(*_):\n    return {version}\n")
        (user.folder / "key.txt").write_text(version)
        plan = user.run("-c", model, "-t", "native.yaml,imports.yaml,reads.yaml", "--dry-run")["plan"]
        hashes |= {row["task_hash"] for row in plan}
    assert len(hashes) == 6
