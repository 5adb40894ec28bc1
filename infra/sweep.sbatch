#!/usr/bin/env bash
# Runs a sweep on a Ray cluster made of this job's nodes. With evalsweep's environment active:
#
#   sbatch --nodes=4 --gpus-per-node=8 --cpus-per-task=64 --time=4:00:00 infra/sweep.sbatch SWEEP.yaml [FLAGS]
#
#SBATCH --job-name=evalsweep
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -euo pipefail

export RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN

# Not under $TMPDIR: the path of Ray's sockets is limited to about 100 bytes.
scratch=$(mktemp -d /tmp/evalsweep-XXXXXX)
driver='' nodes='' signalled=''
# shellcheck disable=SC2317  # The trap calls it.
stop_ray() {
    # Ending srun would kill the nodes outright, and leave their folders.
    scancel --signal=TERM "$SLURM_JOB_ID" || true
    [[ -z $nodes ]] || timeout 10 tail --pid="$nodes" -s 0.1 -f /dev/null || true
    jobs -p | xargs -r kill 2>/dev/null || true
    wait
    rm -rf "$scratch"
}
trap stop_ray EXIT
trap 'signalled=1; [[ -z $driver ]] || kill -USR1 "$driver" 2>/dev/null || true' USR1 TERM

address_of() {
    scontrol show node "$1" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p' |
        python -c 'import socket; print(socket.gethostbyname(input()))'
}

# Ray would size itself to the whole machine, and its fixed ports would meet another job's.
start_ray() {
    exec ray start --block --disable-usage-stats --node-ip-address="$(address_of "$SLURMD_NODENAME")" \
        --object-store-memory=1000000000 --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 "$@"
}

# shellcheck disable=SC2317  # srun calls it.
join() {
    scratch=$(mktemp -d /tmp/evalsweep-XXXXXX)
    trap 'kill $! 2>/dev/null; wait; rm -rf "$scratch"' EXIT
    start_ray --address="$1" --temp-dir="$scratch" \
        --num-cpus="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" &
    wait
}
export -f address_of start_ray join

host=$(address_of "$SLURMD_NODENAME")
port=$(python -c 'import socket, sys; print(socket.create_server((sys.argv[1], 0)).getsockname()[1])' "$host")

# The head takes no workers. Without this file in its home folder it would query cloud metadata addresses.
echo '{}' > "$scratch/ray_bootstrap_config.yaml"
(
    PYTHONUSERBASE=$(python -c 'import site; print(site.getuserbase())') HOME=$scratch start_ray \
        --head --port="$port" --num-cpus=0 --num-gpus=0 --include-dashboard=false --temp-dir="$scratch"
) > "$scratch/head.log" 2>&1 &

# shellcheck disable=SC2016
srun --kill-on-bad-exit=0 --no-kill --cpus-per-task="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" \
    bash -c 'join "$1" > /dev/null' - "$host:$port" &
nodes=$!

# A node that comes later than this is still used.
python - "$host:$port" "$SLURM_JOB_NUM_NODES" "$nodes" <<'PYTHON' || [[ -n $signalled ]] || { cat "$scratch/head.log"; exit 1; }
import os, sys, time, ray
ray.init(address=sys.argv[1], _node_ip_address=sys.argv[1].partition(":")[0], logging_level="ERROR")
deadline = time.monotonic() + 300
while sum(node["Alive"] for node in ray.nodes()) <= int(sys.argv[2]) and time.monotonic() < deadline:
    if not os.path.exists(f"/proc/{sys.argv[3]}"):
        sys.exit("error: no node could start Ray; the cause is above.")
    time.sleep(1)
PYTHON

status=143
if [[ -z $signalled ]]; then
    evalsweep run "$@" --ray "$host:$port" &
    driver=$!
    # A trapped signal ends `wait` early.
    while kill -0 "$driver" 2>/dev/null; do wait "$driver" || true; done
    wait "$driver" && status=0 || status=$?
fi

# After `scancel` the job is no longer running, and after a preemption Slurm may have requeued it already.
if [[ $status -ne 0 && ( -n $signalled || $status -eq 138 || $status -eq 143 ) && $(squeue -h -j "$SLURM_JOB_ID" -o %T) == RUNNING ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
