"""Runs a real Ray cluster of several nodes on loopback, with declared GPUs and a head that has none."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

from evalsweep.workers.pool.embedded import head_environment

PLUGINS = Path(__file__).parent / "plugins"


class Cluster:
    def __init__(self, process, env):
        self.process, self.env = process, env
        self.address = process.stdout.readline().strip()
        self.secrets = {name: value for name, value in env.items() if name.startswith("RAY_AUTH")}

    def add_node(self, gpus):
        """Returns its raylet."""
        print(gpus, file=self.process.stdin, flush=True)
        return psutil.Process(int(self.process.stdout.readline()))

    def pending_gpus(self):
        """Returns the GPUs of each request that an autoscaler would see waiting."""
        print("demand", file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


@contextlib.contextmanager
def running(node_env=(), python_path=()):
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        env = os.environ | dict(node_env) | head_environment(Path(scratch))
        env |= {"PYTHONPATH": os.pathsep.join(map(str, filter(None, [*python_path, PLUGINS, env.get("PYTHONPATH")])))}
        env |= {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "RAY_TMPDIR": scratch}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, __file__], env=env, start_new_session=True, **pipes) as process:
            try:
                yield Cluster(process, env)
            finally:
                started = psutil.Process(process.pid).children(recursive=True)
                os.killpg(process.pid, signal.SIGKILL)
                for child in started:
                    with contextlib.suppress(psutil.Error):
                        child.kill()


def pending_gpus(address):
    from ray._raylet import GcsClient
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    waiting = get_cluster_resource_state(GcsClient(address)).pending_resource_requests
    gpus = [int(entry.request.resources_bundle.get("GPU", 0)) for entry in waiting for _ in range(entry.count)]
    return sorted(filter(None, gpus))


def serve():
    from ray import cluster_utils

    cluster = cluster_utils.Cluster()
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    cluster.add_node(num_cpus=0, num_gpus=0, include_dashboard=False, _system_config=quick)
    print(cluster.address, flush=True)
    for line in sys.stdin:
        if line == "demand\n":
            print(json.dumps(pending_gpus(cluster.address)), flush=True)
            continue
        node = cluster.add_node(num_cpus=2, num_gpus=int(line))
        raylet = node.all_processes["raylet"][0].process
        # Its workers would take a zombie for a living raylet.
        threading.Thread(target=raylet.wait, daemon=True).start()
        print(raylet.pid, flush=True)


if __name__ == "__main__":
    serve()
