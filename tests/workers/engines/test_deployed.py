"""Real llama.cpp, sharktank and `vllm serve` agree with the `hf` engine at float32."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import httpx
import pytest

from evalsweep.tasks.requests import Failure, Request, Sampling
from evalsweep.workers.engines import engine_class
from evalsweep.workers.engines.base import Settings
from support import exports
from support.direct import CPU_VLLM, Collector, ask, connect, load
from support.user import User, wait_for

FLOAT32 = {"dtype": "float32"}
TASKS = [
    {"name": "arc_easy", "limit": 3},
    {"name": "gsm8k", "limit": 2, "fewshot": 0, "chat": True, "gen": {"max_gen_toks": 12}},
]
REQUESTS = [
    Request("loglikelihood", "What is 1 + 2?\nAnswer: ", "3 made é€"),
    Request("loglikelihood", "", "Then yes"),
    Request("loglikelihood", "no " * 40, " yes</s>", window=16),
    Request("loglikelihood_rolling", "Then 3 and 4 made 7. " * 3, window=16),
    # Their answers cross the edges of pages, beside shorter and longer ones.
    *(Request("generate_until", "What is 5 + 6? " * count, sampling=Sampling(40)) for count in (1, 9, 3)),
    Request("generate_until", "<s>[user] 7\n[assistant] ", sampling=Sampling(30, ("e", "\n"))),
]


@pytest.fixture(scope="module")
def llama_cpp():
    if not shutil.which("llama-server"):
        pytest.skip("needs llama.cpp's programs on the PATH")


@pytest.fixture(scope="module")
def sharktank():
    if not find_spec("amdsharktank"):
        pytest.skip("needs sharktank (`make setup-sharktank`)")


@pytest.fixture(scope="module")
def tiny_gguf(llama_cpp, model, tmp_path_factory):
    return exports.write_gguf(model, tmp_path_factory.mktemp("gguf") / "tiny-F32.gguf", "gpt-2")


@pytest.fixture(scope="module")
def expected(model):
    return ask(*load(model, window=256), REQUESTS)


class Process:
    def __init__(self, *command, env=None):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        self.env, self.url = os.environ | (env or {}), f"http://127.0.0.1:{port}"
        self.start()

    def start(self):
        self.process = subprocess.Popen(self.command, env=self.env, stdout=sys.stderr, start_new_session=True)

    def wait(self):
        def is_ready():
            assert self.process.poll() is None
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/health", trust_env=False).is_success

        wait_for(is_ready, 400)

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def check_agreement(user, checkpoints):
    """Returns the sweep's outcome. Each entry is compared with the first."""
    outcome = user.run(user.write_sweep(checkpoints=checkpoints, tasks=TASKS, engine_args=FLOAT32))
    first, *others = (user.query("samples", "--model", entry["model"]) for entry in checkpoints)
    assert len(first) == 7
    for sample, reference in (pair for other in others for pair in zip(other, first, strict=True)):
        assert sample["requests"] == reference["requests"] and sample["task_hash"] == reference["task_hash"], sample[
            "model"
        ]
        for request, response, wanted in zip(
            sample["requests"], sample["responses"], reference["responses"], strict=True
        ):
            assert response == pytest.approx(wanted, abs=0.01 * request["tokens"]), sample["model"]
    return outcome


def check_responses(responses, expected):
    assert not [outcome for outcome in (*responses, *expected) if isinstance(outcome, Failure)]
    for response, wanted in zip(responses, expected, strict=True):
        assert (response.text, response.finish_reason, response.tokens) == (
            wanted.text,
            wanted.finish_reason,
            wanted.tokens,
        )
        assert (response.logprob, response.is_greedy) == (
            pytest.approx(wanted.logprob, abs=0.002 * response.tokens),
            wanted.is_greedy,
        )


@pytest.mark.engines
def test_gguf_irpa_and_llama_server_agree_with_hf(llama_cpp, sharktank, smollm, shared_data, tmp_path):
    gguf, irpa = exports.write_gguf(smollm, tmp_path / "smol-F32.gguf"), exports.write_irpa(smollm, tmp_path / "a.irpa")
    user, exact = User(tmp_path, shared_data), ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 1024, "-t", 1]
    with contextlib.closing(Process("llama-server", "--offline", "-m", gguf, *exact)) as server:
        server.wait()
        entries = [
            {"model": "hf", "path": smollm, "engine": "hf"},
            {"model": "gguf", "path": gguf},
            {"model": "irpa", "path": irpa, "tokenizer": smollm},
            {"model": "served", "path": "smol", "engine_args": {"url": server.url}},
        ]
        outcome = check_agreement(user, entries)
    assert {row["engine"] for row in outcome["scores"]} == {"hf", "llamacpp", "sharktank", "server"}
    assert next(iter(user.query("status")[0]["nodes"].values()))["versions"].keys() >= {"llama.cpp", "sharktank"}
    assert not user.processes()


@pytest.mark.vllm
def test_vllm_serve_agrees_with_hf(smollm, shared_data, tmp_path):
    settings = ["--dtype", "float32", "--enforce-eager", "--max-model-len", 1024, "--block-size", 32]
    # Its engine is a process of its own, which must reach the server by loopback too.
    env = CPU_VLLM | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_API_KEY": "hunter2", "OMP_NUM_THREADS": "1"}
    user = User(tmp_path, shared_data)
    user.env["OPENAI_API_KEY"] = "hunter2"
    with contextlib.closing(
        Process(Path(sys.executable).with_name("vllm"), "serve", smollm, *settings, env=env)
    ) as server:
        server.wait()
        served = {"model": "served", "path": smollm, "engine_args": {"url": server.url}}
        check_agreement(user, [{"model": "hf", "path": smollm, "engine": "hf"}, served])
        # With no tokenizer here, the server's own template is used.
        flags = ("-c", "smol", "--engine-arg", f"url={server.url}", "--chat", "--max-tokens", 12, "--json")
        sample = user.query("samples", "--model", "hf", "-t", "gsm8k")[0]
        reply = json.loads(
            user.call("generate", *flags, "-p", f"Question: {sample['doc']['question']}\nAnswer:").stdout
        )
    assert reply["text"] == sample["responses"][0] and reply["generated_per_s"] > 0


@pytest.mark.engines
def test_llamacpp_scores_parts_of_characters_windows_and_end_tokens(tiny_gguf, expected):
    sink, settings = Collector(), Settings("float32", 256, None, False, (), 320, {}, has_tokenizer=False)
    with contextlib.closing(engine_class("llamacpp")(tiny_gguf.parent, settings, sink)) as engine:
        check_responses(ask(engine, sink, REQUESTS), expected)
        sampled = [
            Request("generate_until", "1", sampling=Sampling(9, temperature=1.0), seed=0, repeat=n) for n in (0, 1)
        ]
        first, second = ask(engine, sink, sampled)
        assert first.text != second.text and ask(engine, sink, sampled[:1]) == [first]


@pytest.mark.engines
def test_prompt_that_is_timed_again_finds_llamacpps_cache(tiny_gguf):
    sink, settings = Collector(), Settings("auto", 256, None, False, (), 320, {}, has_tokenizer=False, timing=True)
    with contextlib.closing(engine_class("llamacpp")(tiny_gguf.parent, settings, sink)) as engine:
        for _ in range(3):
            assert ask(engine, sink, [REQUESTS[5]])[0].tokens == 40
        assert sum("id_task" in slot for slot in engine._client.call("/slots")) == 1


@pytest.mark.engines
def test_llamacpp_gives_a_greedy_answer_that_is_no_utf8(llama_cpp, model, tmp_path):
    from safetensors.torch import load_file, save_file

    # The tiny model's lone bytes are made as likely as its other tokens.
    tensors = load_file((folder := shutil.copytree(model, tmp_path / "bytes")) / "model.safetensors")
    head = tensors["lm_head.weight"]
    save_file(tensors | {"lm_head.weight": head / head.norm(dim=1, keepdim=True)}, folder / "model.safetensors")
    requests = [Request("generate_until", f"Then {n}", sampling=Sampling(12, ("a",))) for n in range(6)]
    expected, gguf = ask(*load(folder), requests), exports.write_gguf(folder, tmp_path / "gguf" / "a.gguf", "gpt-2")
    sink, settings = Collector(), Settings("float32", 256, None, False, (), 320, {}, has_tokenizer=False)
    with contextlib.closing(engine_class("llamacpp")(gguf.parent, settings, sink)) as engine:
        check_responses(ask(engine, sink, requests), expected)
    assert any("\ufffd" in response.text for response in expected)


@pytest.mark.engines
def test_sharktank_has_pages_for_every_answer_of_a_batch(sharktank, model, expected, tmp_path):
    exports.write_irpa(model, shutil.copytree(model, tmp_path / "tiny") / "model.irpa")
    check_responses(ask(*load(tmp_path / "tiny", window=256, engine="sharktank"), REQUESTS), expected)


@pytest.mark.engines
def test_llama_server_that_is_killed_and_restarted_loses_nothing(tiny_gguf, expected):
    with contextlib.closing(
        Process(
            "llama-server", "--offline", "-m", tiny_gguf, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 256, "-t", 1
        )
    ) as server:
        server.wait()
        engine, sink = connect(server.url)
        engine.add({request.key(): request for request in REQUESTS})
        while not sink:
            engine.step()
        server.close()
        server.start()
        while len(sink) < len(REQUESTS):
            engine.step()
    assert engine._client.outages
    check_responses([sink[request.key()] for request in REQUESTS], expected)


@pytest.mark.engines
def test_glob_of_quantised_split_and_broken_files(tiny_gguf, user):
    (folder := user.folder / "quants").mkdir()
    quantised = shutil.move(exports.quantise(tiny_gguf, "Q8_0"), folder)
    split = ["llama-gguf-split", "--split-max-tensors", "8", tiny_gguf, folder / "tiny-F32"]
    subprocess.run(split, check=True, capture_output=True)
    (folder / "tiny-Q4_0.gguf").write_bytes(Path(quantised).read_bytes()[:-5000])
    (folder / "mmproj-tiny.gguf").touch()
    arguments = ("-c", "quants/*.gguf", "-t", "choose", "--limit", 5)
    outcome = user.run(*arguments, "--stage", "stage", status=1)
    assert len(list(folder.glob("tiny-F32-*"))) == 3 and outcome["engines"]["starts"] == 2
    assert {(row["model"], row["checkpoint"]) for row in outcome["scores"]} == {("tiny", "F32"), ("tiny", "Q8_0")}
    assert ["tiny-Q4_0.gguf is incomplete" in problem for problem in outcome["problems"]] == [True]
    assert not user.processes() and not list((user.folder / "stage").iterdir())
    assert user.query("compare", "tiny@F32", "tiny@Q8_0")[0]["paired"]
    shutil.move(quantised, user.folder / "renamed.gguf")
    assert user.run("-c", "renamed.gguf", *arguments[2:])["requests"]["computed"] == 0
    next(folder.glob("*00002-of*")).unlink()
    assert "00002-of-00003.gguf is missing" in user.refused("-c", "quants/tiny-F32*", "-t", "choose")
