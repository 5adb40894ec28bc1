"""infra/sweep.sbatch on real Slurm daemons, in namespaces whose only network is their own loopback."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import tiny
from support.user import ROOT, count_right_responses, read_trace, scripted, wait_for

pytestmark = pytest.mark.slurm

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.2)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
GresTypes=gpu
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=a NodeHostname={host} NodeAddr=127.0.0.2 Port=17001 CPUs=8 Gres=gpu:2
NodeName=b NodeHostname={host} NodeAddr=127.0.0.3 Port=17002 CPUs=8 Gres=gpu:2
PartitionName=all Nodes=a,b Default=yes
"""
# When this shell ends, the kernel ends every process in its namespace.
DAEMONS = """
ip link set lo up && ip address add 127.0.0.2/8 dev lo && ip address add 127.0.0.3/8 dev lo || exit
slurmctld -D > controller.log 2>&1 &
for node in a b; do slurmd -D -N $node > $node.log 2>&1 & done
read -r pid _ < /proc/self/stat; echo "$pid"; mount -t proc proc /proc; read _
"""


@pytest.fixture
def slurm(user):
    """Runs a command on a cluster of two nodes with two declared GPUs each, and returns its output."""
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "ip"))):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and iproute2")
    folder = user.folder / "slurm"
    folder.mkdir()
    (folder / "slurm.conf").write_text(CONFIG.format(host=platform.node().partition(".")[0], folder=folder))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
    env = user.env | {"SLURM_CONF": str(folder / "slurm.conf")}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    namespaces = ["--net", "--pid", "--mount"]
    with subprocess.Popen(
        ["unshare", *namespaces, "--fork", "sh", "-c", DAEMONS], cwd=folder, env=env, **pipes
    ) as daemons:
        if not (pid := daemons.stdout.readline().strip()):
            pytest.skip("needs to make network and process namespaces")

        def call(*command):
            entered = ["nsenter", f"--target={pid}", *namespaces, f"--wd={user.folder}", *map(str, command)]
            return subprocess.run(entered, env=env, capture_output=True, text=True, timeout=60).stdout.strip()

        wait_for(lambda: call("sinfo", "-h", "-o", "%D %t") == "2 idle", 60)
        yield call


def test_job_keeps_to_its_allocation_and_saves_and_requeues_on_a_signal(user, model, slurm):
    checkpoints = tiny.training_run(model, user.folder / "run", [1, 2, 3])
    gate, trace, output = (user.folder / name for name in ("gate", "trace", "output"))
    gate.touch()
    allocation = ("--nodes=2", "--gpus-per-node=1", "--cpus-per-task=3", f"--output={output}")
    sweep = (*user.data, "-c", "run", "-t", "choose", *scripted(gate=gate, trace=trace))
    job = slurm("sbatch", "--parsable", *allocation, ROOT / "infra" / "sweep.sbatch", *sweep)

    def state():
        return slurm("squeue", "-h", "--states=all", "-j", job, "-o", "%T")

    for number, signal in enumerate(("USR1", "TERM"), 1):
        wait_for(lambda: len(read_trace(trace)) == 20 * number or state() == "FAILED")  # noqa: B023
        assert state() == "RUNNING", output.read_text()
        wait_for(lambda: user.query("status")[0]["requests"]["computed"] == 20)
        slurm("scancel", "--batch", f"--signal={signal}", job)
        wait_for(lambda: state() == "PENDING", 60)
        if signal == "TERM":
            gate.unlink()
        # Slurm holds a requeued job back for two minutes.
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
    wait_for(lambda: state() in ("COMPLETED", "FAILED"))

    assert state() == "COMPLETED", output.read_text()
    runs = user.query("status")
    assert [run["state"] for run in runs] == ["complete", "interrupted", "interrupted"]
    assert [node["hardware"]["cores"] for node in runs[0]["nodes"].values()] == [min(3, len(os.sched_getaffinity(0)))]
    first = {(line["raylet"], line["gpus"]) for line in read_trace(trace)[:20]}
    assert len(first) == len({raylet for raylet, _ in first}) == 2, "one worker on each node, which has two GPUs"
    assert len(read_trace(trace)) == count_right_responses(user, *checkpoints) == 600
    assert "Traceback" not in output.read_text()
