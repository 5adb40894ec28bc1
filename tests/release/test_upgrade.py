"""A store of format 1 is upgraded with its unfinished work, and never under a sweep of the release that wrote it."""

import contextlib
import json
import os
import platform
import shutil
import sqlite3
import time
from pathlib import Path

import pytest

from evalsweep.orchestrator.store import REVISION, sealed
from support.user import User, values


@pytest.fixture
def user(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("0.1.zip"), tmp_path)
    return User(tmp_path, None)


@contextlib.contextmanager
def database(store):
    with contextlib.closing(sqlite3.connect(store / "results.db")) as connection, connection:
        yield connection


def revision(store):
    with database(store) as connection:
        return connection.execute("SELECT version_num FROM alembic_version").fetchone()[0]


def test_responses_of_an_interrupted_sweep_are_scored_and_not_computed_again(user):
    with database(user.store) as old:
        old.execute("DELETE FROM journal")
        for file, *scope in old.execute("SELECT file, fingerprint, engine_key, run_id FROM sealed").fetchall():
            old.executemany(
                "INSERT INTO journal (fingerprint, engine_key, run_id, key, text, logprob, is_greedy, finish_reason, "
                "tokens) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                [(*scope, *response.__reduce__()[1]) for response in sealed.read_responses(user.store / file)],
            )
        for table in ("scores", "tags", "results", "sealed"):
            old.execute(f"DELETE FROM {table}")
    shutil.rmtree(user.store / "results")
    outcome = json.loads(user.call("run", "sweep.yaml", "--json").stdout)
    assert (outcome["requests"]["computed"], outcome["engines"]["starts"]) == (0, 0)
    recorded = json.loads((user.folder / "surface.json").read_text())["run"]["scores"]
    assert values(outcome["scores"], "checkpoint", "variant") == values(recorded, "checkpoint", "variant")
    assert revision(user.store) == REVISION


def test_store_is_only_read_while_an_older_release_runs_in_it(user):
    with database(user.store) as old:
        alive = platform.node(), os.getpid(), time.time()
        old.execute("UPDATE runs SET state = 'running', host = ?, pid = ?, started_at = ? WHERE id = 1", alive)
    assert user.query("scores")
    assert "run 1 of an older evalsweep is using the store" in user.call("run", "sweep.yaml", status=2).stderr
    assert revision(user.store) == "0001"


def test_store_that_is_merged_into_another_keeps_its_format(user):
    user.call("import", user.store, "--store", "other")
    assert (revision(user.store), revision(user.folder / "other")) == ("0001", REVISION)
    assert values(user.query("scores", "--store", "other"), "checkpoint") == values(user.query("scores"), "checkpoint")
