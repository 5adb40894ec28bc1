"""Kills the driver and its workers at random moments. `make soak` runs it; SOAK_SEED picks the moments."""

import contextlib
import os
import random
import sqlite3
import time
from collections import Counter

import pytest

from evalsweep.orchestrator.history.rows import run_rows
from support import tiny
from support.user import finish, read_trace, scripted, user_with, values, wait_for

KILLS = 50


def answers(user):
    return [(row["step"], row["task"], row["doc_id"], row["responses"]) for row in user.query("samples")]


@pytest.mark.soak
@pytest.mark.cold
def test_fifty_kills_lose_no_answer_and_double_none(user, model, prepared_store, mirror, tmp_path_factory):
    rng = random.Random(int(os.environ.get("SOAK_SEED", 0)))
    tiny.training_run(model, user.folder / "run", range(1, 25))
    sweep, trace = ("-c", user.folder / "run", "-t", "choose,write,exam"), user.folder / "trace"
    with user_with(prepared_store, tmp_path_factory.mktemp("undisturbed"), mirror) as calm:
        expected = calm.run(*sweep, *scripted())
        expected_answers = answers(calm)

    def launch():
        return user.launch(*sweep, *scripted(trace=trace, delay=0.02), "--workers", rng.randint(1, 3))

    def workers():
        assert driver.poll() is None, f"the sweep ended after {kills.total()} kills:\n{driver.errors.read_text()}"
        listed = {worker["pid"] for run in run_rows(user.store, 1) for worker in run["workers"]}
        return [process for process in user.processes() if process.pid in listed]

    kills, moments, driver = Counter(), [], launch()
    while kills.total() < KILLS:
        victim, place = rng.choice(["driver", "worker"]), rng.random()
        if victim == "worker":
            wait_for(workers)
            time.sleep(rng.uniform(0, 2))
            living = wait_for(workers)
            living[int(place * len(living))].kill()
            moments.append(time.time())
        else:
            time.sleep(rng.uniform(0.1, 6))
            driver.kill()
            moments.append(time.time())
            driver.communicate()
            with contextlib.suppress(AssertionError):
                wait_for(lambda: not user.processes(), 20)
            assert [process.cmdline() for process in user.processes()] == []
            driver = launch()
        kills[victim] += 1
    outcome = finish(driver)

    assert values(outcome["scores"], "step", "stderr") == values(expected["scores"], "step", "stderr")
    assert len(user.query("scores", "--all")) == len(expected["scores"])
    assert sorted(answers(user)) == sorted(expected_answers)
    times = {}
    for line in read_trace(trace):
        times.setdefault((line["weights"], line["key"]), []).append(line["time"])
    assert len(times) == expected["requests"]["computed"]
    repeated = [moment for answered in times.values() for moment in sorted(answered)[:-1]]
    # A killed driver's workers go on for a moment, until they are stopped.
    assert all(any(-1.5 < repeat - moment < 4 for moment in moments) for repeat in repeated), (
        "a saved answer was computed again"
    )
    with contextlib.closing(sqlite3.connect(user.store / "results.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert database.execute("SELECT count(*) FROM journal").fetchall() == [(0,)]
    print(f"\n{dict(kills)}; {len(times):,} answers, {len(repeated):,} computed again around a kill")
