"""Stands in for a process that `fork_server` runs: hands over its files and signals, and exits with its status."""

import json
import os
import signal
import socket
import sys

address, passed, *argv = sys.argv[1:]
descriptors = [int(number) for number in passed.split(",")]
request = {"argv": argv, "descriptors": descriptors, "cwd": os.getcwd(), "env": dict(os.environ)}  # noqa: PTH109

with socket.socket(socket.AF_UNIX) as server:
    server.connect(address)
    socket.send_fds(server, [b"."], descriptors)
    server.sendall(json.dumps(request).encode() + b"\n")
    for descriptor in descriptors[3:]:
        os.close(descriptor)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda received, _: server.sendall(b"%d\n" % received))
    status = int(server.recv(16) or -signal.SIGKILL)
if status < 0:
    os.kill(os.getpid(), signal.SIGKILL)
sys.exit(status)
