"""Runs the benchmarks. Run nothing else on the machine meanwhile."""

import argparse
import os
import tempfile
from pathlib import Path

import against_lm_eval
import dialogues
import engine_thread
import history
import large_cluster
import long_context
import mmlu
import overhead
import search
import session
import simulation
import storage

from evalsweep.workers import devices
from evalsweep.workers.process.environment import NO_TELEMETRY

BENCHMARKS = {
    "choices": against_lm_eval.choices,
    "runner-tokens": against_lm_eval.runner_tokens,
    "engine-thread": engine_thread.measure,
    "generation": against_lm_eval.generation,
    "unshared": against_lm_eval.unshared,
    "mt-bench": dialogues.against_inspect,
    "judged": dialogues.judged,
    "ruler": long_context.ruler,
    "mmlu-preparing": mmlu.preparing,
    "mmlu-results": mmlu.many_results,
    "mmlu-supply": mmlu.supply,
    "rerun": overhead.rerun,
    "throughput": overhead.throughput,
    "long-prompts": overhead.long_prompts,
    "history": history.queries,
    "search-simulated": search.simulated,
    "race": search.real,
    "session": session.warm,
    "storage": storage.sweep,
    "simulation": simulation.report,
    "large-cluster": large_cluster.report,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]}")
    os.environ.update(NO_TELEMETRY)
    print(devices.hardware(), devices.versions(), sep="\n")
    for name in names:
        print(f"\n== {name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            BENCHMARKS[name](Path(folder))


if __name__ == "__main__":
    main()
