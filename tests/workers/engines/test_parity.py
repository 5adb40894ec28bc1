"""Our prompts, responses and scores equal lm-eval's, on the same backend, at float32."""

import json
import operator
import os
import subprocess

import pytest

from support import fork_server
from support.direct import CPU_VLLM
from support.user import DEFINITIONS, User, values

ANSWER = {"gen": {"max_gen_toks": 40}, "generates": True}
BENCHMARKS = {
    "arc_easy": {"name": "arc_easy", "limit": 8},
    "mmlu_anatomy-5-shot": {"name": "mmlu_anatomy", "limit": 2, "fewshot": 5},
    "lambada_openai": {"name": "lambada_openai", "limit": 16},
    "wikitext": {"name": "wikitext", "limit": 1, "rolling": True},
    "gsm8k": {"name": "gsm8k", "limit": 2, **ANSWER},
    "gsm8k-chat": {"name": "gsm8k", "limit": 2, "fewshot": 1, "chat": True, **ANSWER},
    "winogrande": {"name": "winogrande", "limit": 6},
}
FEATURES = {
    "nested-groups": {"name": "exam", "limit": 20},
    "fraction": {"name": "choose", "limit": 0.1, "fewshot": 2},
    "chat-and-system": {"name": "choose", "limit": 8, "fewshot": 2, "chat": True, "system": "Be exact."},
    "trailing-space": {"name": "predict", "limit": 50},
    "filters-and-stops": {"name": "write", "limit": 30, "fewshot": 1, "generates": True},
    "chat-generation": {"name": "write", "limit": 9, "chat": True, "generates": True},
    "several-windows": {"name": "read", "limit": 10, "rolling": True},
    "cut-choices": {"name": "choose", "limit": 7, "fewshot": 15, "truncate": "left"},
    "cut-generation": {"name": "write", "limit": 6, "fewshot": 15, "truncate": "left", "generates": True},
    "shuffled": {"name": "shuffle_cached", "limit": 12},
}


class Comparison:
    def __init__(self, folder, cases, engine, model, mirror, window, **tasks):
        setup = {"backend": engine, "model": model, "mirror": mirror, "window": window, "cases": list(cases.values())}
        (folder / "cases.json").write_text(json.dumps(setup | tasks, default=str))
        command = fork_server.command(fork_server.start(), "support.reference", "cases.json", "reference.json")
        done = subprocess.run(command, cwd=folder, env=os.environ | CPU_VLLM, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        self.reference = dict(zip(cases, json.loads((folder / "reference.json").read_text()), strict=True))

        self.cases = cases
        self.user = User(folder, mirror)
        entries = [{k: v for k, v in case.items() if k not in ("generates", "rolling")} for case in cases.values()]
        arguments = {"dtype": "float32", "max_model_len": window}
        self.sweep = self.user.write_sweep(checkpoints=[model], tasks=entries, engine=engine, engine_args=arguments)
        self.outcome = self.user.run(self.sweep)
        self.samples = self.user.query("samples")

    def check(self, name):
        case, reference = self.cases[name], self.reference[name]
        for task, expected in reference["results"].items():
            rows = [
                row
                for row in self.outcome["scores"]
                if row["task"] == task
                and row["n"] == expected["sample_len"]
                and row["options"].get("chat") == case.get("chat")
            ]
            keys = {key for key in expected if "," in key and "_stderr" not in key}
            assert keys and sorted(f"{row['metric']},{row['filter']}" for row in rows) == sorted(keys)
            for row in rows:
                check_score(row, expected)
            by_doc = {
                (sample["doc_id"], sample["filter"]): sample
                for sample in self.samples
                if sample["task_hash"] == rows[0]["task_hash"]
            }
            references = reference["samples"].get(task, [])
            assert len(by_doc) == len(references)
            for wanted in references:
                check_sample(by_doc[wanted["doc_id"], wanted["filter"]], wanted)


def check_score(row, expected):
    assert row["value"] == pytest.approx(expected[f"{row['metric']},{row['filter']}"], rel=1e-4)
    stderr = expected[f"{row['metric']}_stderr,{row['filter']}"]
    tolerance = 0.05 if row["metric"] == "perplexity" else 1e-9
    assert row["stderr"] == (None if stderr == "N/A" else pytest.approx(stderr, rel=tolerance))


def check_sample(sample, reference):
    assert sample["target"] == reference["target"]
    rows = zip(sample["requests"], sample["responses"], reference["arguments"], reference["resps"], strict=True)
    for request, response, arguments, (expected,) in rows:
        assert request["prompt"] == arguments[0]
        if request["kind"] == "loglikelihood":
            assert request["continuation"] == arguments[1]
            assert response == pytest.approx(expected[0], abs=1e-3)
            assert request["is_greedy"] == expected[1]
        elif request["kind"] == "loglikelihood_rolling":
            assert response == pytest.approx(expected, rel=1e-5)
        else:
            assert response == expected


@pytest.fixture(scope="module")
def benchmarks(tmp_path_factory, engine, shared_data, smollm):
    folders = ["arc", "mmlu/default", "lambada", "wikitext", "gsm8k", "winogrande"]
    return Comparison(tmp_path_factory.mktemp("real"), BENCHMARKS, engine, smollm, shared_data, 1280, folders=folders)


@pytest.fixture(scope="module")
def features(tmp_path_factory, engine, model, mirror):
    return Comparison(
        tmp_path_factory.mktemp("features"), FEATURES, engine, model, mirror, 128, include_path=DEFINITIONS
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", BENCHMARKS)
def test_real_benchmark_scores_as_in_lm_eval(benchmarks, case):
    benchmarks.check(case)


@pytest.mark.slow
def test_wikitext_was_compared_over_several_windows(benchmarks):
    (sample,) = [sample for sample in benchmarks.samples if sample["task"] == "wikitext"]
    assert sample["requests"][0]["tokens"] > 1280


@pytest.mark.parametrize("case", FEATURES)
def test_task_feature_scores_as_in_lm_eval(features, case):
    features.check(case)


def test_cut_prompts_and_capped_answers_are_counted(features):
    counts = {(row["task"], row["n"]): (row["truncated"], row["capped"]) for row in features.outcome["scores"]}
    assert counts["choose", 7] == (7, 0)
    assert counts["read", 10] == (0, 0)
    assert {(row["task"], row["n"]) for row in features.outcome["scores"] if row["window"] == 128} == {
        ("read", 10),
        ("choose", 7),
        ("write", 6),
    }
    (result,) = {row["task_hash"] for row in features.outcome["scores"] if (row["task"], row["n"]) == ("write", 30)}
    ends = [
        s["requests"][0]["finish_reason"]
        for s in features.samples
        if (s["task_hash"], s["filter"]) == (result, "whole")
    ]
    assert set(ends) == {"stop", "length"}
    assert counts["write", 30] == (0, ends.count("length"))


def test_two_workers_agree_with_one(features):
    again = features.user.run(features.sweep, "--workers", 2, "--store", "second", "--engine-arg", "max_num_seqs=1")
    assert again["engines"]["starts"] == 2
    assert values(again["scores"], "variant") == pytest.approx(values(features.outcome["scores"], "variant"), rel=1e-4)
    place = operator.itemgetter("variant", "doc_id", "filter")
    samples = features.user.query("samples", "--store", "second")
    for first, second in zip(sorted(features.samples, key=place), sorted(samples, key=place), strict=True):
        assert second["responses"] == pytest.approx(first["responses"], abs=1e-3)
