"""A few-shot sweep of real checkpoints on real data, with the libraries that users get."""

import json

import pytest

from evalsweep.orchestrator import versions
from evalsweep.tasks.requests import Request
from evalsweep.workers.encoding import Encoder, load_tokenizer
from support.direct import distinct_tokens, transformers_logprobs
from support.user import ROOT, User

pytestmark = pytest.mark.cold


@pytest.fixture
def sweep(tmp_path, shared_data, smollm):
    """Sweeps SmolLM2 and a weakened copy, and asserts that each shortcut was on and each number is transformers'."""
    import torch
    from transformers import AutoModelForCausalLM

    def sweep(engine, tasks, limit, *, waste):
        user, models = User(tmp_path, shared_data), {}
        encoder = Encoder(load_tokenizer(smollm, trust_remote_code=False), splices=False)
        for step, scale in ((1, 0.9), (2, 1.0)):
            model = models[step] = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
            model.model.layers[10].mlp.down_proj.weight.data *= scale
            for part in (model, encoder.tokenizer):
                part.save_pretrained(tmp_path / "run" / f"checkpoint-{step}")
        done = user.call("run", *user.data, "-c", "run", "-t", tasks, "--fewshot", 5, "--limit", limit, "--json")
        outcome = json.loads(done.stdout)
        assert {row["engine"] for row in outcome["scores"]} == {engine}
        assert (outcome["fallbacks"], outcome["engines"]) == ([], {"starts": 1, "swaps": 1}), done.stderr

        for row in (row for row in outcome["scores"] if row["metric"] == "acc"):
            marks = []
            for sample in user.query("samples", "-c", f"run@{row['step']}", "-t", row["task"]):
                expected = transformers_logprobs(models[row["step"]], encoder, requests_of([sample]))
                assert sample["responses"] == pytest.approx(expected, abs=1e-3)
                marks.append(expected.index(max(expected)) == int(sample["target"]))
            assert row["value"] == pytest.approx(sum(marks) / limit)
        distinct = 2 * distinct_tokens(encoder, requests_of(user.query("samples", "-c", "run@1")))
        assert distinct <= outcome["tokens"]["computed"] <= distinct + waste * outcome["requests"]["computed"]
        assert outcome["tokens"]["saved"] > distinct

    return sweep


def requests_of(samples):
    return [Request(r["kind"], r["prompt"], r["continuation"]) for sample in samples for r in sample["requests"]]


@pytest.mark.newest
def test_install_from_a_git_url_is_outside_the_source_and_within_the_tested_ranges():
    assert "site-packages" in versions.__file__ and not versions.__file__.startswith(str(ROOT / "orchestrator"))
    assert versions.untested() == []


@pytest.mark.newest
def test_sweep_on_the_newest_transformers_has_every_shortcut_and_its_scores(sweep):
    sweep("hf", "mmlu_anatomy,arc_easy", 2, waste=0)


@pytest.mark.runner
def test_sweep_on_vllms_gpu_runner_has_every_shortcut_and_its_scores(sweep):
    # A request computes again what its context has beyond the last whole block of the cache.
    sweep("vllm", "arc_easy", 2, waste=32)


@pytest.mark.newest
def test_minerva_math_can_judge_an_answer():
    from lm_eval.tasks.minerva_math.utils import is_equiv

    assert is_equiv(r"\frac{1}{2}", r"\frac{2}{4}") and not is_equiv(r"\frac{1}{2}", r"\frac{1}{3}")
