"""Real Ray: embedded, and joined on loopback."""

import contextlib
import ipaddress
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from evalsweep.tasks.errors import InputError
from evalsweep.workers.placement import Node, Placement, place
from evalsweep.workers.pool.threads import JOB_CONFIG, users_threads
from support import hub, ray_cluster, tiny
from support.user import alive, count_right_responses, finish, read_trace, scripted, wait_for

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def cluster():
    """Nodes with three and with four GPUs."""
    with ray_cluster.running() as cluster:
        cluster.raylets = [cluster.add_node(gpus) for gpus in (3, 4)]
        yield cluster


@pytest.mark.slow
def test_groups_of_gpus_are_placed_whole_and_only_our_actors_are_stopped(user, model, cluster):
    user.env |= cluster.secrets
    checkpoints = tiny.training_run(model, user.folder / "run", [1, 2, 3])
    gate, trace = user.folder / "gate", user.folder / "trace"
    gate.touch()
    arguments = ["-c", "run", "-t", "choose", "--ray", cluster.address, *scripted(gpus=2, trace=trace, gate=gate)]
    assert "4 workers of 2 GPU(s) each do not fit: 7 GPU(s) have room for 3" in user.refused(*arguments, "--workers", 4)
    code = (
        f"import ray; ray.init({cluster.address!r}); actor = ray.remote(num_cpus=0)(type('Other', (), {{}})).remote()\n"
    )
    code += "for _ in range(2): print(ray.get(actor.__ray_call__.remote(lambda _: 'alive')), flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], env=cluster.env, **pipes) as other:
        assert other.stdout.readline() == "alive\n"
        driver = user.launch(*arguments)
        wait_for(lambda: len(read_trace(trace)) == 30)
        places = {(line["raylet"], line["gpus"]) for line in read_trace(trace)}
        workers = [psutil.Process(line["pid"]) for line in read_trace(trace)]
        gate.unlink()
        finish(driver)
        assert other.communicate("\n\n")[0] == "alive\n"
    small, large = ([gpus.split(",") for raylet, gpus in places if raylet == node.pid] for node in cluster.raylets)
    assert list(map(len, small)) == [2] and sorted(large[0] + large[1]) == list("0123")
    assert count_right_responses(user, *checkpoints) == 600
    wait_for(lambda: not alive(workers), 10)
    stored = b"".join(file.read_bytes() for file in user.store.rglob("*") if file.is_file())
    assert cluster.secrets["RAY_AUTH_TOKEN"].encode() not in stored


@pytest.mark.slow
def test_auto_asks_the_cluster_what_it_can_run(user, model, cluster, engine):
    user.env |= cluster.secrets
    (plan,) = user.run("-c", model, "-t", "choose", "--ray", cluster.address, "--dry-run")["plan"]
    assert plan["engine"] == engine


@pytest.mark.slow
def test_nodes_that_join_are_used_and_nodes_that_die_count_against_no_request(user, model):
    checkpoints = tiny.training_run(model, user.folder / "run", [1, 2])
    children, gate, trace = (user.folder / name for name in ("children", "gate", "trace"))
    gate.touch()

    def worked_on(raylet):
        return sum(line["raylet"] == raylet.pid for line in read_trace(trace)) >= 10

    with ray_cluster.running() as cluster:
        user.env |= cluster.secrets
        flags = scripted(trace=trace, gate=gate, children=children)
        driver = user.launch("-c", "run", "-t", "choose", "--ray", cluster.address, *flags)
        wait_for(lambda: "waiting for a node" in driver.errors.read_text())
        first = cluster.add_node(1)
        wait_for(lambda: worked_on(first))
        second = cluster.add_node(1)
        wait_for(lambda: worked_on(second))
        started = [psutil.Process(int(pid)) for pid in children.read_text().split()]
        first.kill()
        second.kill()
        wait_for(lambda: driver.errors.read_text().count("lost its node") == 2)
        wait_for(lambda: not alive(started), 10)
        gate.unlink()
        cluster.add_node(1)
        outcome = finish(driver)
    assert "failed" not in driver.errors.read_text()
    assert outcome["requests"]["computed"] == count_right_responses(user, *checkpoints) == 400


@pytest.mark.slow
def test_node_that_cannot_load_leaves_the_checkpoints_to_the_other(user, model, cluster):
    user.env |= cluster.secrets
    checkpoints = tiny.training_run(model, user.folder / "run", range(4))
    flags = scripted(gpus=3, refuse_on_raylet=cluster.raylets[0].pid, delay=0.005)
    result = user.call("run", *user.data, "-c", "run", "-t", "choose", "--ray", cluster.address, *flags)
    assert result.stderr.count("could not load") == 1
    assert count_right_responses(user, *checkpoints) == 800


@pytest.mark.slow
def test_autoscaler_sees_demand_for_as_many_workers_as_there_is_work_for(user, model):
    tiny.training_run(model, user.folder / "run", range(3))
    (gate := user.folder / "gate").touch()
    with ray_cluster.running() as cluster:
        user.env |= cluster.secrets
        driver = user.launch("-c", "run", "-t", "choose", "--ray", cluster.address, *scripted(gpus=2, gate=gate))
        wait_for(lambda: cluster.pending_gpus() == [1])
        cluster.add_node(2)
        wait_for(lambda: cluster.pending_gpus() == [2, 2])
        gate.unlink()
        finish(driver)
        wait_for(lambda: cluster.pending_gpus() == [])


@pytest.mark.slow
def test_hub_token_and_thread_count_reach_a_joined_clusters_workers_and_are_not_stored(user, model):
    with hub.serving(user, [tiny.copy(model, user.folder / "hub" / "main")]):
        nodes = {name: user.env[name] for name in ("HF_ENDPOINT", "HF_HOME")}
        with ray_cluster.running(nodes) as cluster:
            cluster.add_node(1)
            user.env |= cluster.secrets | {"HF_TOKEN": "hf_hunter2", "OMP_NUM_THREADS": "7"}
            trace = user.folder / "trace"
            user.run("-c", "tests/trained", "-t", "choose", "--ray", cluster.address, *scripted(trace=trace))
    assert {(line["hub_token"], line["threads"]) for line in read_trace(trace)} == {("hf_hunter2", "7")}
    assert not any(b"hunter2" in file.read_bytes() for file in user.store.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"OMP_NUM_THREADS": "3"}, 3),
        ({}, None),
        ({"OMP_NUM_THREADS": "1", "RAY_RAYLET_PID": "9"}, None),
        ({"OMP_NUM_THREADS": "1", JOB_CONFIG: '{"runtime_env": {}}'}, None),
        ({"OMP_NUM_THREADS": "1", JOB_CONFIG: '{"runtime_env": {"env_vars": {"OMP_NUM_THREADS": "5"}}}'}, 5),
    ],
)
def test_users_thread_count_is_told_from_the_one_that_ray_sets(env, expected):
    assert users_threads(env) == expected


def test_auto_takes_vllm_where_it_can_run(user, model, engine):
    assert user.run("-c", model, "-t", "choose", "--dry-run")["plan"][0]["engine"] == engine


def test_cluster_that_is_not_there_is_an_error(user, model):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        error = user.refused("-c", model, "-t", "choose", "--engine", "scripted", "--ray", address)
    assert f"no Ray cluster could be joined at {address}" in error


def has_bootstrap_file(head):
    """Raises `NoSuchProcess` for a head that was just killed, since its home folder is removed with it."""
    home = head.environ().get("HOME")
    if home and (Path(home) / "ray_bootstrap_config.yaml").exists():
        return True
    if not alive(psutil.wait_procs([head], timeout=2)[1]):
        raise psutil.NoSuchProcess(head.pid)
    return False


@pytest.mark.cold
def test_embedded_ray_and_its_engine_use_loopback_alone(user, model, engine):
    driver = user.start("run", *user.data, "-c", model, "-t", "choose", "--engine", engine)
    addresses, homes = set(), set()

    def watch():
        for process in user.processes():
            with contextlib.suppress(psutil.Error):
                ends = [end for link in process.net_connections() for end in (link.laddr, link.raddr) if end]
                addresses.update((process.name(), end.ip.removeprefix("::ffff:")) for end in ends)
                if process.name() == "gcs_server":
                    homes.add(has_bootstrap_file(process))
        return driver.poll() is not None

    wait_for(watch)
    driver.communicate()
    assert driver.returncode == 0
    assert len(addresses) > 2
    assert [(name, address) for name, address in addresses if not ipaddress.ip_address(address).is_loopback] == []
    assert homes == {True}, "without this file a head queries cloud metadata addresses"
    wait_for(lambda: not user.processes(), 2)


@pytest.mark.parametrize(
    ("nodes", "workers", "gpus", "expected"),
    [
        ([Node(2, 0)], None, 1, Placement(1, 0, 2, 1)),
        ([Node(2, 0)], 2, 1, Placement(2, 0, 1, 1)),
        ([Node(0, 0), Node(8, 0), Node(8, 0)], None, 1, Placement(2, 0, 8, 2)),
        ([Node(64, 8)], None, 1, Placement(8, 1, 8, 1)),
        ([Node(64, 8)], None, 0, Placement(1, 0, 64, 1)),
        ([Node(4, 0), Node(60, 6), Node(60, 6)], None, 4, Placement(2, 4, 60, 2)),
    ],
)
def test_placement(nodes, workers, gpus, expected):
    assert place(nodes, workers, gpus) == expected


def test_group_of_gpus_must_fit_on_one_node():
    with pytest.raises(InputError, match="needs 4 GPUs on one node, but the largest node has 2"):
        place([Node(8, 2), Node(8, 2)], None, 4)
