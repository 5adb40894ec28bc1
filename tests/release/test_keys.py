"""Golden keys. Stores depend on them: if one of these fails, the change orphans every stored result."""

import dataclasses
import hashlib
import json
from pathlib import Path

import pytest

from evalsweep.orchestrator.checkpoints.layout import fingerprint
from evalsweep.orchestrator.checkpoints.single_files import parts
from evalsweep.orchestrator.plan.corrections import misread_tekken
from evalsweep.orchestrator.plan.engine_choice import choose_engine, split_arguments
from evalsweep.orchestrator.plan.prepare import task_hash
from evalsweep.orchestrator.plan.probe import Facts, Probe, TokenizerSource
from evalsweep.orchestrator.plan.serving import Serving
from evalsweep.orchestrator.sweep.spec import CheckpointSpec
from evalsweep.tasks.catalog import Catalog
from evalsweep.tasks.requests import Request, Sampling
from evalsweep.tasks.samples import Sample
from evalsweep.workers.checkpoint.files import Digest, File
from evalsweep.workers.engines.servers.probing import TEXT
from support import tiny

FACTS = Facts("llama", "bfloat16", 8192, 8192, False, 1000, [0], None, None, None, "model")


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def engine_key(name, facts=FACTS, **arguments):
    return choose_engine(name, split_arguments(CheckpointSpec(path="x", engine_args=arguments)), facts, 100).key


@pytest.mark.parametrize(
    ("request_", "text"),
    [
        (Request("loglikelihood", "2+2=", " 4"), '{"continuation":" 4","kind":"loglikelihood","prompt":"2+2="}'),
        (
            Request("loglikelihood_rolling", "é", window=64),
            '{"kind":"loglikelihood_rolling","prompt":"\\u00e9","window":64}',
        ),
        (
            Request("generate_until", "Q", sampling=Sampling(8, ("\n",))),
            '{"kind":"generate_until","prompt":"Q","sampling":{"max_tokens":8,"stop":["\\n"]}}',
        ),
        (
            Request("generate_until", "Q", sampling=Sampling(8, temperature=0.5), seed=0, repeat=3),
            '{"kind":"generate_until","prompt":"Q","repeat":3,"sampling":{"max_tokens":8,"temperature":0.5},"seed":0}',
        ),
    ],
)
def test_request_key(request_, text):
    assert request_.key() == sha256(text)[:32]


def test_fingerprint():
    digests = {"model.safetensors": Digest("bb", (1, 2, 3)), "config.json": Digest("aa", (4, 5, 6))}
    assert fingerprint(digests) == sha256('[["config.json","aa"],["model.safetensors","bb"]]')


def test_keys_of_deployed_weights():
    assert list(parts(Path("/a/any-name.gguf"))) == ["model.gguf"]
    assert list(parts(Path("/a/b-00002-of-00002.gguf"))) == [f"model-0000{n}-of-00002.gguf" for n in (1, 2)]
    assert engine_key("llamacpp", flags="") == sha256('{"dtype":null,"engine":"llamacpp","revision":1}')[:32]
    assert engine_key("sharktank") == sha256('{"dtype":"bfloat16","engine":"sharktank","revision":1}')[:32]
    arguments = split_arguments(CheckpointSpec(path="x", engine_args={"url": "http://127.0.0.1:1", "label": "fp8"}))
    found = choose_engine("server", arguments, FACTS, 100, None, Serving(None, None, {}))
    assert found.key == sha256('{"dtype":null,"engine":"server","label":"fp8","revision":1}')[:32]
    assert sha256(TEXT)[:16] == "e4a77fd2cbf38660"


def test_engine_key():
    assert engine_key("vllm") == sha256('{"dtype":"bfloat16","engine":"vllm","revision":1}')[:32]
    assert engine_key("hf", dtype="float") == sha256('{"dtype":"float32","engine":"hf","revision":1}')[:32]


def test_task_hash():
    (task,) = Catalog().resolve("wikitext")
    sample = Sample(0, '{"page":"a"}', '"a"', (Request("loglikelihood_rolling", "a"),))
    assert task.digest() == "75c437697c484bac145aabbb68e1cfa9"
    assert task_hash(task.digest(), [sample]) == "5fdd02a7ac4fa70b9865d94c0e2ee60d"


def test_keys_of_a_whole_run(finished):
    keys = {row["task"]: (row["task_hash"], row["variant"]) for row in finished[1]["scores"]}
    assert keys["write"] == ("2a70b2388d04436b83adc5a32bb1e0dd", "b3ca3646e548679f7ae98a7a0fa00561")
    assert keys["exam"] == ("830a311bf51e0cb284a51ed97b4c61c8", "34246314c064ca01bcb070219a188fc3")


@pytest.mark.parametrize(
    "arguments",
    [
        {"tensor_parallel_size": 4, "gpu_memory_utilization": 0.5, "max_num_seqs": 8, "enforce_eager": True},
        {"dtype": "bf16", "kv_cache_dtype": "auto", "quantization": None, "max_model_len": 4096},
        {"hf_token": "secret", "trust_remote_code": True},
    ],
)
def test_vllm_settings_that_change_no_number_keep_the_key(arguments):
    assert engine_key("vllm", **arguments) == engine_key("vllm")


@pytest.mark.parametrize("arguments", [{"kv_cache_dtype": "fp8"}, {"quantization": "fp8"}, {"never_heard_of": 1}])
def test_other_vllm_settings_change_the_key(arguments):
    assert engine_key("vllm", **arguments) != engine_key("vllm")


def test_window_enters_the_key_where_positions_are_scaled_by_it():
    scaled = dataclasses.replace(FACTS, depends_on_window=True)
    assert engine_key("vllm", scaled, max_model_len=4096) != engine_key("vllm", scaled, max_model_len=8192)
    assert engine_key("vllm", scaled, max_model_len=8192) == engine_key("vllm", scaled)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}


@pytest.mark.parametrize(
    ("engine", "family", "theta", "overrides", "moves"),
    [
        ("vllm", "Qwen3", 5e6, {"rope_scaling": YARN}, True),
        ("vllm", "Llama", 5e5, {"rope_parameters": YARN}, True),
        ("vllm", "Llama", 5e5, {"rope_theta": 1e6}, True),
        ("vllm", "Qwen3", 1e6, {"rope_scaling": YARN}, False),
        ("vllm", "Qwen3", 5e6, {"rope_parameters": YARN | {"rope_theta": 5e6}}, False),
        ("vllm", "Qwen3", 5e6, {"rms_norm_eps": 1e-5}, False),
        ("hf", "Qwen3", 5e6, {"rope_scaling": YARN}, False),
    ],
)
def test_key_moves_only_where_vllm_lost_part_of_a_rope_override(tmp_path, engine, family, theta, overrides, moves):
    tiny.build_model(tmp_path, family=family, rope_parameters={"rope_type": "default", "rope_theta": theta})
    source = TokenizerSource({path.name: File(str(path)) for path in tmp_path.iterdir()}, "tiny", False, None)
    released = {"dtype": "float32", "engine": engine, "hf_overrides": overrides, "revision": 1}
    identity = released | {"corrections": ["rope_overrides"]} if moves else released
    text = json.dumps(identity, sort_keys=True, separators=(",", ":"))
    assert engine_key(engine, Probe(source, None, overrides).run(), hf_overrides=overrides) == sha256(text)[:32]


@pytest.mark.parametrize(
    ("files", "model_type", "moves"),
    [
        (["tekken.json", "tokenizer.json"], "mistral3", True),
        (["tekken.json"], "llama", True),
        (["tekken.json", "tokenizer.json"], "llama", False),
        (["tokenizer.json"], "mistral", False),
    ],
)
def test_key_moves_only_where_tekken_could_be_misread(files, model_type, moves):
    facts = dataclasses.replace(FACTS, misread_tekken=misread_tekken(files, model_type))
    corrections = '"corrections":["tekken"],' if moves else ""
    assert engine_key("hf", facts) == sha256(f'{{{corrections}"dtype":"bfloat16","engine":"hf","revision":1}}')[:32]


def test_keys_of_a_judged_dialogue(talks):
    (row, *_) = talks.run(checkpoint="run/step_1")["scores"]
    asked = [sha256(" ".join(sorted(line["key"] for line in talks.computed(role))))[:16] for role in ("model", "judge")]
    assert (row["task_hash"], row["variant"]) == (
        "37c344f1bea9c00293aba66122c84be4",
        "ed2129b8572ef3d15c7d6b272fc0526d",
    )
    assert asked == ["b4beec2738945498", "886ec27f851da6e2"]


INSPECT_TASK = """from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import model_graded_qa
@task
def graded():
    return Task([Sample("Say 1.", target="1")], scorer=model_graded_qa())
"""


@pytest.mark.slow
def test_variant_of_an_inspect_task(talks, user):
    """Its task hash also has the version of Inspect."""
    (user.folder / "mine.py").write_text(INSPECT_TASK)
    (row, *_) = talks.run(checkpoint="run/step_1", task="inspect:mine.py@graded")["scores"]
    assert row["variant"] == "4431b5d2f6a1764be23f2686c76f7f78"
