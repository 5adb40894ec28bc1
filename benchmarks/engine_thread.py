"""How much CPU time our own code takes on the thread that steps vLLM, where a GPU would be waiting for it."""

import sys
import time

from against_lm_eval import DATA
from timing import ROOT


class Stopwatch:
    """Sums the CPU time of the calling thread within the functions that it wraps."""

    def __init__(self):
        self.seconds = 0

    def wrap(self, function):
        def timed(*arguments, **settings):
            started = time.thread_time()
            try:
                return function(*arguments, **settings)
            finally:
                self.seconds += time.thread_time() - started

        return timed


def measure(folder):
    """The model is tiny, to spare the time of computing. The tokenizer is SmolLM2's, and the questions are real."""
    sys.path.append(str(ROOT / "tests"))
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    from evalsweep.workers.engines import engine_class
    from evalsweep.workers.engines.base import Settings
    from support import tiny
    from support.direct import Asked, Collector, ask

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    samples = Asked("mmlu_anatomy", tokenizer, DATA, fewshot=5).samples
    requests = [request for sample in samples for request in sample.requests]
    AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **tiny.SIZES)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    settings = Settings("float32", 2048, None, False, (0,), len(tokenizer), {})
    engine = engine_class("vllm")(folder, settings, sink := Collector())
    stepping, within_vllm, tokenising, peer = (Stopwatch() for _ in range(4))
    for owner, names, stopwatch in (
        (engine, ("add", "step"), stepping),
        (engine._engine, ("add_request", "step", "abort_request"), within_vllm),
        (engine, ("_tokenise",), tokenising),
    ):
        for name in names:
            setattr(owner, name, stopwatch.wrap(getattr(owner, name)))
    ask(engine, sink, requests)
    engine.close()
    # lm-eval tokenises each choice's context, and that context with the choice, on the thread that calls the engine.
    for request in requests:
        for text in (request.prompt, request.prompt + request.continuation):
            peer.wrap(tokenizer.backend_tokenizer.encode)(text)

    ours, beside, whole = (
        1000 * seconds / len(samples)
        for seconds in (stepping.seconds - within_vllm.seconds, tokenising.seconds, peer.seconds)
    )
    print(
        f"{len(samples)} questions: {ours:.2f} ms each on the engine's thread, and {beside:.2f} ms on the tokeniser's"
    )
    print(f"tokenising every text whole: {whole:.2f} ms each, or {whole / ours:.0f} times as much")
