"""`evalsweep lm-eval`."""

import json
import shlex
import subprocess
import sys

import pytest

from evalsweep.orchestrator import InputError
from evalsweep.orchestrator.sweep.lm_eval_line import as_sweep, parse
from support import tiny
from support.user import DEFINITIONS, ROOT


def test_command_line_becomes_a_sweep():
    line = """--model vllm --tasks ruler,aime24 --apply_chat_template --batch_size auto --seed 7
        --model_args pretrained=org/name,revision=step1,dtype=half,max_length=9000,data_parallel_size=4
        enable_thinking=False
        --gen_kwargs temperature=0.6,top_p=0.95 --metadata '{"max_seq_lengths": [4096, 8192]}'"""
    sweep = as_sweep(parse(shlex.split(line)))
    assert [checkpoint.path for checkpoint in sweep.checkpoints] == ["org/name@step1"]
    assert [task.name for task in sweep.tasks] == ["lm-eval|ruler", "lm-eval|aime24"]
    assert (sweep.engine, sweep.workers, sweep.engine_args) == ("vllm", 4, {"dtype": "half", "max_model_len": 9000})
    assert (sweep.chat, sweep.think, sweep.think_end, sweep.truncate) == (True, False, "", "left")
    assert (sweep.gen, sweep.lengths) == ({"temperature": 0.6, "top_p": 0.95}, (4096, 8192))
    assert (sweep.seed, sweep.prompt_seeds) == (7, (7, 7, 7, 7))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--predict_only", "--predict_only"),
        ("--wandb_args project=x", "--wandb_args"),
        ("--no_such_flag", "--no_such_flag"),
        ("--model gguf", "--model gguf"),
        ("--model_args prefix_token_id=1", "prefix_token_id"),
        ("--apply_chat_template --fewshot_as_multiturn false", "--fewshot_as_multiturn"),
        ("--metadata depth=3", "depth in --metadata"),
        ("--model_args enable_thinking=True", "think_end_token"),
        ("--metadata \"{'max_seq_lengths': [1]}\"", "JSON"),
        ("--seed 0,None,8,52", "--seed"),
        ("--log_samples", "--output_path"),
    ],
)
def test_flag_that_cannot_be_honoured_is_refused_by_name(flags, named):
    with pytest.raises(InputError, match=named):
        as_sweep(parse(shlex.split(f"--tasks arc_easy --model_args pretrained=x {flags}")))


def read_output(folder):
    from lm_eval import utils

    names = [str(path) for path in folder.rglob("*.json*")]
    (summary,) = utils.get_results_filenames(names)
    samples = {}
    for name in utils.get_sample_results_filenames(names):
        assert utils.get_file_datetime(name) == utils.get_file_datetime(summary).removesuffix(".json")
        rows = map(json.loads, (folder / name).read_text().splitlines())
        task = utils.get_file_task_name(name.rpartition("/")[2])
        samples |= {(task, row["doc_id"], row["filter"]): row for row in rows}
    return (folder / summary).parent.name, json.loads((folder / summary).read_text()), samples


@pytest.mark.slow
def test_files_are_those_of_lm_eval_on_the_same_command_line(user, model, mirror):
    from lm_eval.utils import make_table

    final = tiny.copy(model, user.folder / "final")
    tiny.copy(model, final / "checkpoint-1", change=1)
    line = ["--model", "hf", "--model_args", f"pretrained={final},dtype=float32", "--device", "cpu", "--seed", "42"]
    line += ["--tasks", "exam,write", "--num_fewshot", "2", "--limit", "6", "--batch_size", "1"]
    line += ["--include_path", DEFINITIONS, "--log_samples", "--output_path"]
    command = [sys.executable, ROOT / "benchmarks" / "lm_eval_on_mirror.py", mirror, *line, "theirs"]
    done = subprocess.run(command, cwd=user.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    user.call("lm-eval", *line, "ours", "--data-dir", mirror)

    (folder, ours, samples), (expected, theirs, logged) = (
        read_output(user.folder / name) for name in ("ours", "theirs")
    )
    assert folder == expected and {row["checkpoint"] for row in user.query("scores")} == {"final"}
    assert sorted(make_table(ours).splitlines()) == sorted(make_table(theirs).splitlines())
    for name in ("n-samples", "group_subtasks", "model_name"):
        assert ours[name] == theirs[name]
    assert samples.keys() == logged.keys()
    for key, row in logged.items():
        assert list(samples[key]) == list(row)
        for name in ("doc", "target", "doc_hash", "prompt_hash", "target_hash", "metrics", "acc", "exact_match"):
            assert samples[key].get(name) == row.get(name)
        assert json.dumps(samples[key]["resps"]).count("[") == json.dumps(row["resps"]).count("[")
