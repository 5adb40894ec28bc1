"""The index's work on whole columns gives what a plain loop over the requests would."""

import random
from collections import Counter

import pyarrow as pa
import pytest

from evalsweep.orchestrator.plan.index import IndexedTask, RequestIndex
from evalsweep.orchestrator.store import shards
from evalsweep.tasks.requests import Request
from evalsweep.tasks.samples import Sample
from evalsweep.workers import batches


def random_task(rng):
    """Its prompts are drawn from so few that tasks have some in common, and some twice."""
    prompts = [str(rng.randrange(25)) for _ in range(rng.randint(1, 12))]
    return [
        Sample(
            number, "{}", "0", tuple(Request("loglikelihood", prompt, choice) for choice in "abc"[: rng.randint(1, 3)])
        )
        for number, prompt in enumerate(prompts)
    ]


@pytest.mark.parametrize("seed", range(20))
def test_each_unanswered_request_is_sent_once_and_counts_for_every_task_that_has_it(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(shards, "SHARD_BYTES", 25)
    rng = random.Random(seed)
    tasks = [random_task(rng) for _ in range(rng.randint(1, 4))]
    written = [
        shards.write(tmp_path, [(one, one.request_keys(), [7] * len(one.requests)) for one in task]) for task in tasks
    ]
    index = RequestIndex(tmp_path, [IndexedTask(tuple(names), False) for names in written])
    keys = [[key for sample in task for key in sample.request_keys()] for task in tasks]
    stored = {key for task in keys for key in task if rng.random() < 0.3}
    last = len(tasks) - 1, len(keys[-1]) - 1

    pending = index.pending([pa.array(stored, pa.string())], early=[last, (0, 10**6)])
    sent = [
        (number, key, request)
        for rows in index.rows(pending)
        for number, key, request in batches.numbered_requests(batches.read_shard(rows.file), rows)
    ]
    assert sorted(key for _, key, _ in sent) == sorted({key for task in keys for key in task} - stored)
    assert all(request.key() == key for _, key, request in sent)
    assert keys[-1][-1] in stored or sent[0][1] == keys[-1][-1]
    assert index.count_by_task(pending) == Counter({place: len(set(task) - stored) for place, task in enumerate(keys)})
    for number, key, _ in sent:
        needing = {place: 1 for place, task in enumerate(keys) if key in task}
        assert index.count_by_task([range(number, number + 1)]) == needing
    assert index.costs.of(pending).tokens == 7 * len(sent)
