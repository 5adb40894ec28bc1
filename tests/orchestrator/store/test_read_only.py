"""Every query works on a store that the user may only read."""

import contextlib
import shutil
import sqlite3
import subprocess
import sys

import pytest

from evalsweep.orchestrator.store import read_only
from support.user import User, finish, read_trace, scripted, wait_for


@pytest.fixture
def teammate(tmp_path_factory, mirror):
    """Returns a user who sees the given store on a read-only mount."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs util-linux's unshare and user namespaces, to mount a folder read-only")

    def teammate(store):
        reader = User(tmp_path_factory.mktemp("teammate"), mirror)
        reader.store.mkdir()
        script = 'mount --bind "$0" .evalsweep && mount -o remount,ro,bind .evalsweep && exec "$@"'
        reader.command[:0] = ["unshare", "-rm", "sh", "-c", script, str(store)]
        return reader

    return teammate


def test_every_query_works_and_a_run_is_told_where_to_write(returning, finished, teammate):
    reader = teammate(returning.store)
    queries = [["scores"], ["samples"], ["status"], ["best"], ["compare", "math@20", "math@100"]]
    for query in (*queries, ["sql", "SELECT task, value FROM scores"]):
        assert reader.query(*query) == returning.query(*query) != []
    reader.call("report")
    reader.call("export", "-o", "scores.csv")
    assert reader.query("import", ".evalsweep", "--store", "mine")[0]["added"] == 12
    assert "may only be read" in reader.refused(*finished[0])
    assert "may only be read" in reader.call("gc", "-m", "math", "--yes", status=2).stderr


def test_queries_follow_the_owners_sweep_and_survive_its_kill(user, model, teammate):
    reader, gate, trace = teammate(user.store), user.folder / "gate", user.folder / "trace"
    gate.touch()
    arguments = ("-c", model, "-t", "choose", *scripted(gate=gate, trace=trace))
    driver = user.launch(*arguments)
    wait_for(lambda: len(read_trace(trace)) == 10)
    wait_for(lambda: reader.query("status")[0]["requests"]["done"] == 10)
    driver.kill()
    driver.communicate()
    assert wait_for(lambda: reader.query("status")[0]["state"] == "killed")
    gate.unlink()
    assert finish(user.launch(*arguments))["scores"] == reader.query("scores")


@pytest.mark.parametrize("mode", ["wal", "delete"])
def test_copy_of_a_database_that_is_being_written_is_of_one_moment(tmp_path, mode):
    path, copies = tmp_path / "results.db", tmp_path / "copies"
    script = f"""if True:
        import sqlite3, sys, time
        database = sqlite3.connect(sys.argv[1], isolation_level=None)
        database.executescript("PRAGMA journal_mode = {mode}; PRAGMA wal_autocheckpoint = 150; CREATE TABLE t (n, pad)")
        database.executemany("INSERT INTO t VALUES (0, zeroblob(3000))", [()] * 100)
        print(flush=True)
        while True:
            database.execute("UPDATE t SET n = n + 1")
            time.sleep(0.002)"""
    seen = set()
    with subprocess.Popen([sys.executable, "-c", script, path], stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            while len(seen) < 50:
                copies.mkdir()
                with contextlib.closing(sqlite3.connect(read_only.snapshot(path, copies))) as copy:
                    ((number, count),) = copy.execute("SELECT n, count(*) FROM t GROUP BY n")
                assert count == 100
                seen.add(number)
                shutil.rmtree(copies)
        finally:
            writer.kill()
