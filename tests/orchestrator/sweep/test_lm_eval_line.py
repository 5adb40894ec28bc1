"""`evalsweep lm-eval`."""

import argparse
import ast
import json
import re
import shlex
import subprocess
import sys
from importlib.metadata import metadata
from pathlib import Path

import pytest

from evalsweep.orchestrator import InputError
from evalsweep.orchestrator.plan.engine_choice import split_arguments
from evalsweep.orchestrator.sweep.lm_eval_line import as_sweep, parse
from evalsweep.orchestrator.sweep.lm_eval_table import FLAGS, MODEL_ARGUMENTS
from evalsweep.orchestrator.sweep.spec import checkpoint_entries
from evalsweep.tasks.options import resolve_sampling
from evalsweep.workers import devices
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
        ("--model_args delta=other", "delta in --model_args"),
        ("--model_args backend=seq2seq", "backend"),
        ("--model_args subfolder=step1", "subfolder"),
        ("--model_args 'chat_template_args={\"effort\":1}'", "chat_template_args"),
        ("--model vllm --model_args truncation_side=middle", "truncation_side"),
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


def test_table_has_every_flag_and_model_argument_of_lm_eval_and_the_manual_names_each():
    import lm_eval
    from lm_eval._cli.run import Run

    parser = Run.create(argparse.ArgumentParser().add_subparsers())._parser
    assert {action.dest for action in parser._actions} - {"help"} == FLAGS.keys()
    for engine, file in {"hf": "huggingface.py", "vllm": "vllm_causallms.py"}.items():
        # Its vLLM class cannot be imported without vLLM.
        nodes = ast.walk(ast.parse((Path(lm_eval.__file__).parent / "models" / file).read_text()))
        init = next(node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == "__init__")
        assert {argument.arg for argument in init.args.args[1:]} <= MODEL_ARGUMENTS[engine].keys()
    manual = (ROOT / "docs" / "lm-eval.md").read_text()
    sections = dict(section.lower().split("\n", 1) for section in manual.split("\n## ")[1:])
    named = [("--", FLAGS), *(("", table) for table in MODEL_ARGUMENTS.values())]
    for dashes, name, kind in ((dashes, name, own.kind) for dashes, table in named for name, own in table.items()):
        assert f"`{dashes}{name}`" in sections[kind], name


@pytest.mark.parametrize("engine", MODEL_ARGUMENTS)
def test_each_model_argument_is_passed_over_or_refused_by_name_as_the_table_says(engine):
    def sweep(argument, notice):
        return as_sweep(parse(["--model", engine, "--tasks", "t", "--model_args", "pretrained=x", argument]), notice)

    for name, treatment in MODEL_ARGUMENTS[engine].items():
        notices = []
        if treatment.kind == "refused":
            with pytest.raises(InputError, match=name):
                sweep(f"{name}=7", notices.append)
        elif treatment.kind == "passed over":
            assert sweep(f"{name}=7", notices.append).engine_args == {} and name in notices.pop()
        for value in treatment.harmless:
            assert sweep(f"{name}={value}", notices.append).engine_args == {} and not notices


def test_each_command_in_lm_evals_readme_runs_or_is_refused_for_one_of_its_own_words():
    text = metadata("lm_eval").json["description"].replace("\\\n", " ")
    lines = re.findall(r"^(?:(?:accelerate|torchrun) .*?)?lm[-_]eval +((?:--|ls |run ).*)$", text, re.MULTILINE)
    taken = 0
    for line in (re.sub(r"\{\w+\}", "2", line) for line in lines):
        words = shlex.split(line.replace("```", "")) + ["--model_args", "pretrained=x"] * ("pretrained=" not in line)
        try:
            checkpoint_settings = checkpoint_entries(as_sweep(parse(words)))[0]
            taken += bool(split_arguments(checkpoint_settings))
        except InputError as error:
            refused = re.fullmatch(r"evalsweep cannot honour (?:`lm-eval )?([\w-]+).*", error.cause)
            assert refused and refused[1] in line and error.remedy, (line, error)
    assert len(lines) > 30 and taken >= 10


def test_revision_reaches_the_adapter_and_the_tokenizer_and_a_folder_hides_no_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("piqa", "mine"):
        Path(name).mkdir()
        Path(name, "a.yaml").touch()
    sweep = as_sweep(parse(["-t", "piqa,mine", "-a", "pretrained=o/m,peft=o/a,tokenizer=o/t,revision=r"]))
    assert (sweep.base, sweep.checkpoints[0].path, sweep.tokenizer) == ("o/m@r", "o/a@r", "o/t@r")
    assert [task.name for task in sweep.tasks] == ["lm-eval|piqa", "lm-eval|mine/a.yaml"]


def test_config_file_is_read_and_flags_win_over_it(tmp_path):
    text = (
        "model: vllm\nmodel_args: {pretrained: org/name, max_gen_toks: 999}\ntasks: [a, b]\nnum_fewshot: 0\nlimit: 5\n"
    )
    (tmp_path / "eval.yaml").write_text(
        text + "seed: 3\napply_chat_template: true\nlog_samples: false\nwrite_out: true"
    )
    notices = []
    sweep = as_sweep(parse(["--config", str(tmp_path / "eval.yaml"), "--limit", "2"], notices.append))
    assert (sweep.engine, sweep.fewshot, sweep.limit, sweep.chat, sweep.prompt_seeds) == ("vllm", 0, 2, True, (3,) * 4)
    assert [task.name for task in sweep.tasks] == ["lm-eval|a", "lm-eval|b"] and "--write_out" in notices[0]
    budgets = [resolve_sampling(task, sweep.gen).max_tokens for task in ({}, {"max_gen_toks": 5})]
    assert budgets == [999, 5]


@pytest.mark.parametrize(
    ("gpus", "words", "expected"),
    [
        (4, "parallelize=True --device cuda:0", {"tensor_parallel_size": 4}),
        (0, "parallelize=True", {}),
        (0, "--device cuda:0", {}),
        (1, "--device cuda", {"device": "cuda"}),
        (0, "--device mps:0", {"device": "mps"}),
    ],
)
def test_model_is_placed_where_lm_eval_would_place_it(monkeypatch, gpus, words, expected):
    monkeypatch.setattr(devices, "gpu_names", lambda: ["H100"] * gpus)
    assert as_sweep(parse(f"--tasks t --model_args pretrained=x {words}".split())).engine_args == expected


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
