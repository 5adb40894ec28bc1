"""Several drivers, and several hosts, on one store."""

import os
import platform
import time
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from evalsweep.orchestrator import InputError, Store
from evalsweep.orchestrator.store import leases, runs
from evalsweep.orchestrator.store.database import Database
from support import tiny
from support.user import count_right_responses, finish, is_running, read_trace, scripted, wait_for


@pytest.mark.slow
@pytest.mark.ray
def test_drivers_share_the_work_and_a_dead_ones_lease_lapses(user, model):
    checkpoints = tiny.training_run(model, user.folder / "run", range(6))
    gate, traces = user.folder / "gate", [user.folder / f"trace-{n}" for n in range(3)]
    gate.touch()
    drivers = [
        user.launch("-c", "run", "-t", "choose", *scripted(gate=gate, trace=trace, delay=0.005)) for trace in traces
    ]
    wait_for(lambda: all(len(read_trace(trace)) == 10 for trace in traces))
    wait_for(lambda: [run["requests"]["done"] for run in user.query("status")] == [10] * 3)
    assert len({read_trace(trace)[0]["raylet"] for trace in traces}) == 3, "each has a Ray of its own"
    drivers[0].kill()
    drivers[0].communicate()
    wait_for(lambda: not is_running(read_trace(traces[0])[0]["pid"]), 15)
    gate.unlink()
    while any(driver.poll() is None for driver in drivers):
        Store(user.store).scores()
        time.sleep(0.1)
    first, second = map(finish, drivers[1:])
    assert first["scores"] == second["scores"] == user.query("scores", "--all")
    assert min(first["requests"]["computed"], second["requests"]["computed"]) >= 200
    computed = [(line["weights"], line["key"]) for trace in traces for line in read_trace(trace)]
    assert len(computed) == len(set(computed)) == count_right_responses(user, *checkpoints) == 1200


def test_lease_of_a_driver_on_another_host_lapses_when_it_falls_silent(tmp_path, monkeypatch):
    with closing(Database(tmp_path, create=True)) as database:
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(platform, "node", lambda: "gpu7")
            theirs = runs.start(database, {}, {}, {}, forced=False)
        ours = runs.start(database, {}, {}, {}, forced=False)
        assert leases.take(database, theirs, ("weights", "engine")) is None
        assert leases.take(database, ours, ("weights", "engine")) == "run 1 on gpu7"
        later = time.time() + runs.SILENCE_SECONDS + 1
        monkeypatch.setattr(time, "time", lambda: later)
        assert leases.take(database, ours, ("weights", "engine")) is None


def mount(monkeypatch, folder, kind, options):
    mounts = [*psutil.disk_partitions(all=True), SimpleNamespace(mountpoint=str(folder), fstype=kind, opts=options)]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)


def test_store_that_is_moved_to_a_network_filesystem_leaves_wal_for_good(tmp_path, monkeypatch):
    def mode():
        with closing(Database(tmp_path, create=True)) as database:
            return database.journal_mode()

    assert mode() == "wal"
    with monkeypatch.context() as client:
        mount(client, tmp_path, "nfs4", "rw,vers=4.2,local_lock=none")
        assert mode() == "delete"
    assert mode() == "delete"
    assert not (tmp_path / "hosts").exists()


@pytest.mark.parametrize(("kind", "option"), [("lustre", "localflock"), ("nfs", "nolock"), ("nfs4", "local_lock=all")])
def test_second_host_is_refused_where_locks_are_local(tmp_path, monkeypatch, kind, option):
    def open_on(host):
        monkeypatch.setattr(platform, "node", lambda: host)
        return Database(tmp_path, create=True)

    mount(monkeypatch, tmp_path, kind, f"rw,{option}")
    with closing(open_on("gpu1.cluster")), closing(open_on("gpu1.cluster")) as database:
        assert database.journal_mode() == "delete"
        with pytest.raises(InputError, match=f"gpu1.cluster has the store .* locks are local \\({option}\\)"):
            open_on("login")
    with closing(open_on("killed")):
        (left,) = tmp_path.glob("hosts/*")
        os.utime(left, (time.time() - 61,) * 2)
        open_on("requeued").close()
