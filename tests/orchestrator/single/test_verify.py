"""Tests `evalsweep verify`."""

import dataclasses
import json
import math

import pytest

from evalsweep.orchestrator.single.verify.checks import OutputChecker
from evalsweep.orchestrator.single.verify.engine_side import Measurement
from evalsweep.orchestrator.single.verify.reference import ReferenceAnswer
from evalsweep.tasks.requests import Response
from support import tiny
from support.adapters import build_adapter
from support.user import User, pretend_gpu

CHECKS = ["versions", "device", "load", "loglikelihoods", "greedy_text", "prefix_sharing", "weight_swap", "long_prompt"]
SMALL = ("--engine-arg", "max_model_len=256")


@pytest.fixture
def newcomer(tmp_path):
    (folder := tmp_path / "work").mkdir()
    return User(folder, None)


def failures(user, *arguments):
    report = json.loads(user.call("verify", *arguments, *SMALL, "--json", status=1).stdout)
    assert not report["ok"]
    return {check["name"]: check["detail"] for check in report["checks"] if not check["ok"]}


def test_sound_engine_passes_without_ray_lm_eval_or_a_network_and_leaves_nothing(newcomer, model, engine, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules.update(ray=None, lm_eval=None, datasets=None)")
    newcomer.env |= {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    flags = ("--engine", engine, "--engine-arg", "max_num_batched_tokens=512")
    report = json.loads(newcomer.call("verify", "-c", model, *flags, "--json").stdout)
    assert report["ok"] and [check["name"] for check in report["checks"] if check["ok"]] == CHECKS
    details = {check["name"]: check["detail"] for check in report["checks"]}
    assert "There and back" in details["weight_swap"] and "window of 2,048" in details["long_prompt"]
    assert min(report["tokens_per_s"].values()) > 0 and report["peak_memory"]["process_bytes"] > 100e6
    assert "transformers" in report["versions"] and report["hardware"]["gpus"] == []
    assert not list(newcomer.folder.iterdir()) and not newcomer.processes()


@pytest.mark.slow
def test_adapter_in_half_precision_passes_and_the_table_ends_with_what_a_bug_report_needs(newcomer, model, tmp_path):
    build_adapter(model, tmp_path / "lora" / "step_1", seed=1)
    printed = newcomer.call("verify", "-c", tmp_path / "lora", *SMALL, "--engine-arg", "dtype=bfloat16").stdout
    ending = [line.partition(":")[0] for line in printed.splitlines()[-5:]]
    assert ending == ["verified", "speed", "peak memory", "hardware", "versions"] and "There and back" in printed


@pytest.mark.parametrize(
    ("fault", "failed"),
    [("drift", {"loglikelihoods", "greedy_text", "long_prompt", "weight_swap"}), ("stale", {"weight_swap"})],
)
@pytest.mark.slow
def test_engine_that_computes_wrongly_or_keeps_its_old_weights_fails_with_a_remedy(newcomer, model, fault, failed):
    details = failures(newcomer, "-c", model, "--engine", "faulty", "--engine-arg", f"fault={fault}")
    assert details.keys() == failed and "--no-swap" in details["weight_swap"]
    assert all("--engine" in detail for name, detail in details.items() if name != "weight_swap")


@pytest.mark.slow
def test_model_that_shares_no_prefixes_fails_that_check_alone(newcomer, tmp_path):
    folder = tiny.build_model(tmp_path / "granite", family="Granite", logits_scaling=4.0)
    (detail,) = (details := failures(newcomer, "-c", folder)).values()
    assert list(details) == ["prefix_sharing"] and "scales or caps its logits" in detail and "--engine vllm" in detail


def test_gpu_that_torch_cannot_use_fails_before_anything_is_loaded(newcomer, model, tmp_path):
    pretend_gpu(newcomer, tmp_path)
    assert "Install a build of torch" in failures(newcomer, "-c", model)["device"]


def test_tensor_parallelism_without_the_gpus_fails(newcomer, model):
    details = failures(newcomer, "-c", model, "--engine-arg", "tensor_parallel_size=2")
    assert "needs 2 GPUs, but there are 0" in details["tensor_parallel"]


def scored(*logprobs):
    return Measurement([Response("", logprob=logprob, tokens=1) for logprob in logprobs])


@pytest.mark.parametrize(
    ("dtype", "error", "ok"),
    [("float32", 1e-4, True), ("float32", 0.05, False), ("bfloat16", 0.05, True), ("bfloat16", 0.3, False)],
)
def test_tolerance_suits_the_dtype(dtype, error, ok):
    assert (
        OutputChecker("vllm", dtype, is_quantised=False).loglikelihoods(scored(-1 - error, -2 + error), [-1, -2]).ok
        == ok
    )


@pytest.mark.parametrize(("logprobs", "expected"), [((-1, math.nan), (-1, -2)), ((-1, -2), (math.nan, -2))])
def test_nan_on_either_side_never_passes(logprobs, expected):
    assert not OutputChecker("vllm", "bfloat16", is_quantised=False).loglikelihoods(scored(*logprobs), expected).ok


@pytest.mark.parametrize(("gap", "ok"), [(0.001, True), (1.0, False), (None, False)])
def test_greedy_text_may_differ_only_at_a_near_tie(gap, ok):
    answer = dataclasses.replace(scored(), responses=[Response("", "north")])
    assert (
        OutputChecker("vllm", "float32", is_quantised=False).greedy_text([answer], [ReferenceAnswer("south", gap)]).ok
        == ok
    )
