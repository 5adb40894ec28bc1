"""Kills sweeps again and again, and compares what they leave with an undisturbed run. SOAK_SEED picks the points."""

import contextlib
import itertools
import json
import os
import random
import re
import shutil
import sqlite3
import time
from collections import Counter
from typing import NamedTuple

import psutil
import pytest

from evalsweep.orchestrator.history.rows import run_rows
from evalsweep.orchestrator.store import packs, records, sealed
from evalsweep.workers import batches
from support import fork_server, tiny
from support.user import scripted, unpack_results, user_with, values, wait_for

CHECKPOINTS = 12
KILLS = int(os.environ.get("SOAK_KILLS", 1000))
# The phases in which a fault may strike, each with about the most steps that it takes, and whether only writes count.
POINTS = {
    "preparing": (20_000, False),
    "sharding": (12, True),
    "saving": (5, True),
    "scoring": (5000, False),
    "sealing": (12, True),
    "committing": (20, True),
    "gc": (25, True),
}


def answers(user):
    return sorted((row["step"], row["task"], row["doc_id"], row["responses"]) for row in user.query("samples"))


class Undisturbed(NamedTuple):
    sweep: tuple
    scores: list
    answers: list
    fingerprints: dict
    """It has each checkpoint's, under the hash of its weights."""
    deletable: set
    """These answers are of the task `extra`, whose results `gc` is told to delete."""


class Round:
    """This is one sweep from an empty store to its end, with faults on its way."""

    def __init__(self, user, undisturbed, rng, counts):
        self.user, self.undisturbed, self.rng, self.counts = user, undisturbed, rng, counts
        self.trace = user.folder / "trace"
        self.saved = set()
        self.computed = 0
        self.marks = (user.folder / f"mark{number}" for number in itertools.count())

    def run(self):
        early = self.rng.choices(["preparing", "sharding", "clock"], k=5)
        later = self.rng.choices(["saving", "scoring", "sealing", "committing", "clock"], k=14)
        for point in (*early, *later, "end", "gc", "gc", "gc", "end"):
            if point == "end":
                outcome = self.user.run(*self.undisturbed.sweep, *scripted(trace=self.trace))
            elif point == "clock":
                self.strike_by_the_clock(self.rng.randint(0, 3) if "ray" in self.user.marks else 0)
            else:
                self.strike_in_phase(point, "full" if self.rng.random() < 0.12 else "kill")
            self.check()
        user, expected = self.user, self.undisturbed.scores
        assert values(outcome["scores"], "step", "stderr") == values(expected, "step", "stderr")
        assert self.computed >= len(self.saved) > 0
        assert len(user.query("scores", "--all")) == len(expected)
        assert answers(user) == self.undisturbed.answers
        assert select(user.store, "SELECT count(*) FROM journal") == [(0,)]
        assert "failed" not in {row["state"] for row in user.query("doctor", "--rebuild")}
        assert values(user.query("scores"), "step") == values(expected, "step")

    def launch(self):
        engine = scripted(trace=self.trace, delay=0.002)
        return self.user.start(
            "run", *self.user.data, *self.undisturbed.sweep, *engine, "--workers", self.rng.randint(1, 2)
        )

    def strike_in_phase(self, phase, kind):
        most, writes = POINTS[phase]
        mark = next(self.marks)
        entry = 0 if phase in ("gc", "preparing", "sharding") else self.rng.randrange(3)
        fault = {"phase": phase, "kind": kind, "entry": entry, "call": self.rng.randrange(most), "writes": writes}
        self.user.env[fork_server.FAULT] = json.dumps(fault | {"mark": str(mark)})
        if phase == "gc":
            process = self.user.start("gc", "--yes", "-c", f"run@{self.rng.randint(1, CHECKPOINTS)}", "-t", "extra")
        else:
            process = self.launch()
        del self.user.env[fork_server.FAULT]
        _, stderr = process.communicate(timeout=300)
        assert "Traceback" not in stderr and process.returncode in (-9, 0, 1, 2), (fault, stderr)
        self.counts[kind, phase] += mark.exists()

    def strike_by_the_clock(self, victims):
        driver = self.launch()
        for _ in range(victims):
            if not (workers := wait_for(lambda: self.workers() or driver.poll() is not None)) or workers is True:
                break
            time.sleep(self.rng.uniform(0, 0.5))
            with contextlib.suppress(psutil.NoSuchProcess):  # The sweep may have ended meanwhile.
                self.rng.choice(workers).kill()
                self.counts["kill", "a worker"] += 1
        time.sleep(
            self.rng.uniform(0, 0.3) if victims else self.rng.uniform(0.05, 5 if "ray" in self.user.marks else 1)
        )
        self.counts["kill", "the driver, by the clock"] += driver.poll() is None
        driver.kill()
        driver.communicate()

    def workers(self):
        running = [run for run in run_rows(self.user.store, 1) if run["state"] == "running"]
        listed = {worker["pid"] for run in running for worker in run["workers"]}
        return [process for process in self.user.processes() if process.pid in listed] if listed else []

    def check(self):
        """Asserts that no process is left, the store is sound, and no saved answer was lost or computed again."""
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not self.user.processes(), 20)
        assert [process.cmdline() for process in self.user.processes()] == []
        store = self.user.store
        self.trace.touch()
        # A kill can tear a line, whose answer was then never given.
        traced = re.findall(r'\{"key": "(\w+)", [^{}]*"weights": "(\w+)"', self.trace.read_text())
        assert not self.saved & {(self.undisturbed.fingerprints[weights], key) for key, weights in traced}
        self.computed += len(traced)
        self.trace.unlink()
        if not (store / "results.db").exists() or not select(store, "SELECT 1 FROM sqlite_master"):
            assert not self.saved
            return
        assert select(store, "PRAGMA integrity_check") == [("ok",)]
        now = {*journalled_answers(store), *sealed_answers(store, "task != 'extra'")}
        now -= self.undisturbed.deletable
        assert now >= self.saved
        self.saved = now


def result_files(store):
    loose = [path for path in store.glob("results/*/*") if path.suffix != ".zip"]
    return [*loose, *packs.packed(records.folders(store))]


def select(store, query):
    with contextlib.closing(sqlite3.connect(store / "results.db")) as database:
        return database.execute(query).fetchall()


def journalled_answers(store):
    rows = select(store, "SELECT fingerprint, responses FROM journal")
    return {(fingerprint, key) for fingerprint, arrow in rows for key in batches.unpack(arrow)["key"].to_pylist()}


def sealed_answers(store, condition):
    """Returns the fingerprint and the key of each response of the results that meet the condition."""
    query = (
        f"SELECT DISTINCT sealed.fingerprint, file FROM sealed JOIN results ON sealed.id = sealed_id WHERE {condition}"
    )
    files = select(store, query)
    return {(fingerprint, one.key) for fingerprint, file in files for one in sealed.read_responses(store / file)}


@pytest.fixture
def undisturbed(tmp_path_factory, model, mirror, prepared_store):
    folder = tmp_path_factory.mktemp("soak")
    tiny.training_run(model, folder / "run", range(1, CHECKPOINTS + 1))
    (folder / "extra.csv").write_text("question,answer\nSky?,blue\nSea?,green\n")
    sweep = ("-c", folder / "run", "-t", f"choose,write,exam,{folder / 'extra.csv'}", "--limit", 12)
    with user_with(prepared_store, tmp_path_factory.mktemp("undisturbed"), mirror) as user:
        scores = user.run(*sweep, *scripted())["scores"]
        files = select(user.store, "SELECT * FROM fingerprints")
        fingerprints = {json.loads(hashes)["model.safetensors"]: fingerprint for fingerprint, hashes in files}
        return Undisturbed(sweep, scores, answers(user), fingerprints, sealed_answers(user.store, "task = 'extra'"))


@pytest.fixture
def soak(undisturbed, tmp_path_factory, mirror, prepared_store):
    def soak(pool, share):
        """Runs sweeps until they have had this share of the kills, and returns how often each fault struck."""
        rng, counts = random.Random(f"{os.environ.get('SOAK_SEED', 0)} {pool}"), Counter()
        sweeps = kills = 0
        while kills < share * KILLS:
            with user_with(prepared_store, tmp_path_factory.mktemp("round"), mirror) as user:
                shutil.rmtree(user.store)
                Round(user, undisturbed, rng, counts).run()
            shutil.rmtree(user.folder)
            sweeps += 1
            kills = sum(count for (kind, _), count in counts.items() if kind == "kill")
        print(f"{pool}: {kills} kills in {sweeps} sweeps; {dict(sorted(counts.items()))}")
        return counts

    return soak


@pytest.mark.soak
@pytest.mark.ray
def test_kills_on_ray_lose_no_answer_and_double_none(soak):
    assert soak("Ray", 0.3)["kill", "a worker"]


@pytest.mark.soak
def test_kills_on_the_local_pool_lose_no_answer_and_double_none(soak):
    counts = soak("the local pool", 0.75)
    missed = [(kind, phase) for phase in POINTS for kind in ("kill", "full") if not counts[kind, phase]]
    assert not missed, "nothing was lost, but these faults never struck: raise SOAK_KILLS"


@pytest.mark.parametrize("call", [0, 1, 2, 3, 4, 6, 9, 12])
def test_gc_that_is_killed_leaves_no_score_without_its_samples_and_is_finished_by_the_next(returning, call):
    fault = {"phase": "gc", "kind": "kill", "entry": 0, "call": call, "writes": True, "mark": "struck"}
    returning.env[fork_server.FAULT] = json.dumps(fault)
    returning.call("gc", "--yes", "-t", "write", status=-9)
    del returning.env[fork_server.FAULT]
    assert "failed" not in {row["state"] for row in returning.query("doctor", "--rebuild")}
    is_deleted = not returning.query("scores", "-t", "write")
    returning.call("gc", "--yes", *([] if is_deleted else ["-t", "write"]))
    assert len(result_files(returning.store)) == 10


@pytest.mark.parametrize(("is_packed", "left"), [(False, 10), (True, 12)])
def test_gc_that_cannot_write_makes_what_room_it_can_and_the_next_run_finishes_its_work(
    returning, finished, is_packed, left
):
    if not is_packed:
        unpack_results(returning.store)
    fault = {"phase": "gc", "kind": "full", "entry": 0, "call": 0, "writes": True, "mark": "struck"}
    returning.env[fork_server.FAULT] = json.dumps(fault)
    returning.call("gc", "--yes", "-t", "write", status=2)
    del returning.env[fork_server.FAULT]
    assert len([path for path in result_files(returning.store) if path.suffix != ".void"]) == left
    assert returning.run(*finished[0])["requests"]["computed"] == 100
    assert len(returning.query("samples", "-t", "write")) == len(finished[2].query("samples", "-t", "write"))


def test_disk_that_is_full_at_the_first_save_gives_a_summary_of_nothing_computed(user, model):
    fault = {"phase": "saving", "kind": "full", "entry": 0, "call": 0, "writes": True, "mark": "struck"}
    user.env[fork_server.FAULT] = json.dumps(fault)
    said = user.call("run", *user.data, "-c", model, "-t", "choose", *scripted(), status=1).stderr
    assert "incomplete: 0 requests computed" in said
