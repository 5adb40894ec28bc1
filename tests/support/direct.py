"""Drives a real engine, or a task's rendering and scoring, from this process, without Ray."""

import random

import pytest

from evalsweep.orchestrator.forks import forked
from evalsweep.tasks.catalog import Catalog
from evalsweep.tasks.errors import Unsuited
from evalsweep.tasks.harness.lengths import at_lengths
from evalsweep.tasks.harness.render import Rendering
from evalsweep.tasks.harness.scoring import score_task
from evalsweep.tasks.options import Options
from evalsweep.tasks.prompting import ModelInterface
from evalsweep.tasks.requests import Response
from evalsweep.workers.encoding import Encoder
from evalsweep.workers.engines import engine_class
from evalsweep.workers.engines.base import Settings
from evalsweep.workers.engines.server import addresses
from evalsweep.workers.engines.servers.client import Client
from evalsweep.workers.engines.servers.probing import probe


class Collector(dict):
    def __init__(self):
        self.tokens, self.signs_of_life, self.notices = 0, 0, []

    def finish(self, outcome):
        assert outcome.key not in self
        self[outcome.key] = outcome

    def count(self, tokens):
        self.tokens += tokens
        self.signs_of_life += 1

    def count_unshared(self, tokens):
        pass

    def grow(self, answer, tokens):
        pass

    def notice(self, text):
        self.notices.append(text)


def load(folder, window=64, engine="hf", shrink=0, adapter_layers=(), **arguments):
    adapter = (16 if adapter_layers else None, adapter_layers)
    settings, sink = Settings("float32", window, None, False, (1,), 320, arguments, *adapter, shrink), Collector()
    return engine_class(engine)(folder, settings, sink), sink


def connect(url, folder=None, **arguments):
    """The server engine, with the folder's tokenizer or else the server's."""
    arguments = {"url": url} | arguments
    served, sink = probe(Client(addresses(arguments)[0]), None), Collector()
    settings = Settings("auto", 1024, None, False, (), 0, arguments, has_tokenizer=bool(folder), served=served)
    return engine_class("server")(folder, settings, sink), sink


def ask(engine, sink, requests):
    sink.clear()
    engine.add({request.key(): request for request in requests})
    while len(sink) < len(set(requests)):
        engine.step()
    return [sink[request.key()] for request in requests]


def transformers_logprobs(model, encoder, requests):
    """Scores one request at a time, with none of our engines' code."""
    import torch

    found = []
    for ((ids, scored),) in encoder.spans(requests):
        with torch.no_grad():
            rows = model(torch.tensor([ids])).logits[0, -scored - 1 : -1].log_softmax(1)
        found.append(rows.gather(1, torch.tensor(ids[-scored:])[:, None]).sum().item())
    return found


def distinct_tokens(encoder, requests):
    """The size of the prefix tree of what a model must be run on."""
    inputs = [span.tokens[:-1] for (span,) in encoder.spans(requests)]
    return len({tuple(ids[: end + 1]) for ids in inputs for end in range(len(ids))})


class Asked:
    """A task, rendered for a tokenizer. `refusal` is why that could not be done."""

    def __init__(self, name, tokenizer, mirror, *, include=(), length=None, window=32768, **options):
        (self.task,) = at_lengths(*Catalog(include).resolve(str(name)), [length])
        interface = ModelInterface(tokenizer, Encoder(tokenizer).chat, window)

        def work(scratch):
            try:
                rendering = Rendering(self.task, Options(**options), interface, mirror, scratch)
                return [sample for batch in rendering for sample in batch], rendering.result
            except Unsuited as refusal:
                return str(refusal)

        found = forked(work, 120)
        self.refusal, self.samples, self.rendered = (found, None, None) if isinstance(found, str) else (None, *found)

    def score(self, *texts):
        """Takes each sample's responses. One that ends in "..." ran out of its budget."""
        responses = [
            [Response("", text, finish_reason="length" if text.endswith("...") else "stop") for text in repeats]
            for repeats in texts
        ]
        scores, _ = forked(lambda _: score_task(self.task, self.rendered.options, self.samples, responses), 120)
        return {score.metric if score.filter == "none" else (score.metric, score.filter): score for score in scores}


def text(length, seed):
    """Of exactly this many tokens."""
    return "".join(random.Random(seed).choices("#%&*=@", k=length))


def same(found, expected):
    assert [response.logprob for response in found] == pytest.approx(
        [response.logprob for response in expected], abs=1e-3
    )
    assert [(response.text, response.is_greedy) for response in found] == [
        (response.text, response.is_greedy) for response in expected
    ]


CPU_VLLM = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
}
