"""A run that goes without a shortcut, or without its GPU, says so."""

import json

import pytest

from evalsweep.workers.engines import attention, packed, turns, vllm_requests
from evalsweep.workers.errors import shortage
from support import tiny
from support.direct import load
from support.user import pretend_gpu


def test_run_with_every_shortcut_lists_none(finished):
    assert finished[1]["fallbacks"] == [] and finished[1]["tokens"]["saved"] > 0


@pytest.mark.slow
def test_fallbacks_are_listed_for_each_checkpoint_and_repeated_in_the_summary(user):
    import torch
    from safetensors.torch import load_file

    for step in (1, 2):
        folder = tiny.build_model(user.folder / "run" / f"step_{step}", seed=step, family="Granite", logits_scaling=4.0)
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    done = user.call("run", *user.data, "-c", "run", "-t", "choose", "--limit", 10, "--engine", "hf", "--json")
    assert sorted(tuple(fallback.values()) for fallback in json.loads(done.stdout)["fallbacks"]) == [
        ("prefix_sharing", "run@1", "it scales or caps its logits"),
        ("prefix_sharing", "run@2", "it scales or caps its logits"),
        ("weight_swap", "run@1", "its weights are not safetensors"),
    ]
    sharing, swap = done.stderr.splitlines()[-2:]
    assert "run@1" in sharing and "run@2" in sharing and "without shared prefixes" in sharing
    assert swap == "fallback: run@1 ran without a swap of weights: its weights are not safetensors."


def test_sharing_that_gives_the_right_numbers_but_saves_nothing_is_a_fallback_on_hf(model, monkeypatch):
    for module in (attention, packed):
        monkeypatch.setattr(module, "shared_length", lambda *_: 0)
    assert load(model, 14)[0].fallbacks == {"prefix_sharing": "that saved no tokens"}


def test_kept_turn_that_gives_other_numbers_is_found_at_the_start(model, monkeypatch):
    copy_of = attention.Rows.copy_of
    monkeypatch.setattr(attention.Rows, "copy_of", lambda rows, _: copy_of(rows, 0))  # Another conversation's.
    assert "prefix_sharing" in load(model, 64)[0].fallbacks

    def with_values_reversed(rows, row):
        return {layer: (keys, values.flip(1)) for layer, (keys, values) in copy_of(rows, row).items()}

    monkeypatch.setattr(attention.Rows, "copy_of", with_values_reversed)
    assert load(model, 64)[0].fallbacks == {"prefix_sharing": "that did not give the same numbers"}


def test_kept_turn_that_is_never_used_is_found_at_the_start(model, monkeypatch):
    monkeypatch.setattr(turns.KeptTurns, "before", lambda *_: None)
    assert load(model, 64)[0].fallbacks == {"prefix_sharing": "that saved no tokens"}


@pytest.mark.parametrize("window", [5, 6, 13, 64])
def test_sound_sharing_passes_its_check_in_any_window(model, window):
    assert load(model, window)[0].fallbacks == {}


@pytest.mark.vllm
def test_sharing_that_gives_the_right_numbers_but_saves_nothing_is_a_fallback_on_vllm(model, monkeypatch):
    ask = vllm_requests._scoring
    monkeypatch.setattr(vllm_requests, "_scoring", lambda **given: ask(**given | {"skip_reading_prefix_cache": True}))
    engine, sink = load(model, 256, "vllm")
    engine.close()
    assert engine.fallbacks == {"prefix_sharing": "vLLM's prefix cache saved no tokens"} and sink.notices


@pytest.mark.slow
def test_gpu_that_torch_cannot_use_and_float32_on_a_gpu_are_both_told(user, model, tmp_path_factory):
    pretend_gpu(user, tmp_path_factory.mktemp("programs"))
    arguments = ("run", *user.data, "-c", model, "-t", "choose", "--limit", 10, "--engine", "hf", "--json")
    done = user.call(*arguments)
    ((shortcut, _, reason),) = (fallback.values() for fallback in json.loads(done.stdout)["fallbacks"])
    assert shortcut == "gpu" and "cannot use the GPU" in reason and "ran without the GPU" in done.stderr
    assert "runs at float32" in done.stderr and "--engine-arg dtype=bfloat16" in done.stderr

    chosen = user.call(*arguments, "--force", "--engine-arg", "device=cpu")
    assert json.loads(chosen.stdout)["fallbacks"] == [] and "float32" not in chosen.stderr
    user.marks = {"ray"}
    doctor = json.loads(user.call("doctor", "--format", "json", status=1).stdout)
    assert [row["check"] for row in doctor if row["state"] == "failed"] == ["GPUs"]


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB", "work"),
        ("No available memory for the cache blocks.", "cache"),
        ("Free memory on device cuda:0 (9.1/79.2 GiB) on startup is less than desired GPU memory utilization", "taken"),
        ("shape mismatch", None),
    ],
)
def test_kind_of_shortage_is_found_also_beneath_vllms_wrapping(message, kind):
    wrapped = RuntimeError("Engine core initialization failed.")
    wrapped.__cause__ = ValueError(message)
    assert shortage(wrapped) == shortage(wrapped.__cause__) == kind
