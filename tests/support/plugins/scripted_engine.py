"""An engine for causing faults and for scale. Its responses are a hash of the weights and the request."""

import ctypes
import hashlib
import json
import math
import os
import re
import shutil
import signal
import subprocess
import time
import zlib
from collections import deque
from pathlib import Path

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Response
from evalsweep.workers.engines.base import Engine

ARGUMENTS = {
    "capacity": "how many tokens it takes at a time",
    "children": "a file for the ids of a child and a grandchild process that it starts",
    "crash_on": "raise at a request whose prompt and continuation hold this text",
    "delay": "seconds per request",
    "delete_on_load": "delete the checkpoint while loading it",
    "die_once": "a marker file; SIGKILL itself after ten requests",
    "first_worker_is_broken": "a marker file; the first load fails",
    "fits_at": "run out of memory until the batch has been halved this often",
    "gate": "compute, without answering, while this file exists",
    "gpus": "how many a worker takes",
    "hang_on_load": "never finish loading",
    "hang_once": "a marker file; hang after ten requests, holding the GIL",
    "load_delay": "seconds per load or swap",
    "loads": "a file for a line per start",
    "long_on": "give a long answer to a prompt that holds this text",
    "nan_on": "give NaN for a prompt that holds this text",
    "no_swap": "fail every swap",
    "refuse_on_raylet": "refuse every load on the node whose raylet has this process id",
    "says": "a JSON file of pairs: a pattern, and the answer to a prompt that has it, in which # stands for a digit",
    "skills": "a JSON file that gives, by the hash of the weights, the share of prompts to which it prefers A",
    "touch_on_load": "change the weights while loading them",
    "trace": "a file for a line per response",
}


class Scripted(Engine):
    neutral = frozenset(ARGUMENTS)
    swaps = True

    @classmethod
    def gpus(cls, arguments):
        return arguments.get("gpus", 1)

    def __init__(self, folder, settings, sink):
        self.arguments, self.sink, self.queue, self.answered = settings.arguments, sink, deque(), 0
        self.shrink, self.capacity = settings.shrink, self.arguments.get("capacity", self.capacity)
        if "loads" in self.arguments:
            with Path(self.arguments["loads"]).open("a") as loads:
                loads.write(json.dumps({"window": settings.window}) + "\n")
        if self.first_time("first_worker_is_broken"):
            raise MemoryError("another program has this GPU")
        if self.arguments.get("refuse_on_raylet") == os.getppid():
            raise InputError("this node lacks a library.")
        if "children" in self.arguments:
            with Path(self.arguments["children"]).open("a") as ids:
                subprocess.Popen(["sh", "-c", "sleep 600 & echo $$ $!; wait"], stdout=ids)
        if "hang_on_load" in self.arguments:
            print("waiting for rank 1", flush=True)
            time.sleep(600)
        self.read(folder)

    def first_time(self, name):
        try:
            return name in self.arguments and not Path(self.arguments[name]).touch(exist_ok=False)
        except FileExistsError:
            return False

    def swap(self, folder):
        if self.arguments.get("no_swap"):
            raise RuntimeError("scripted failure")
        self.read(folder)

    def read(self, folder):
        weights = folder / "model.safetensors"
        self.weights = hashlib.sha256(weights.read_bytes()).hexdigest()
        time.sleep(self.arguments.get("load_delay", 0))
        if "skills" in self.arguments:
            self.skill = json.loads(Path(self.arguments["skills"]).read_text())[self.weights]
        if self.arguments.get("delete_on_load"):
            shutil.rmtree(weights.resolve().parent)
        if self.arguments.get("touch_on_load"):
            with weights.open("r+b") as stream:
                stream.seek(-4, os.SEEK_END)
                stream.write(b"\1\2\3\4")

    def add(self, requests):
        self.queue.extend(requests.items())

    def step(self):
        arguments = self.arguments
        if "gate" in arguments and self.answered >= 10 and Path(arguments["gate"]).exists():
            self.sink.count(0)
            return time.sleep(0.05)
        key, request = self.queue.popleft()
        if "delay" in arguments:
            time.sleep(arguments["delay"])
        self.fail(request)
        number = int(hashlib.sha256(f"{self.weights}{key}".encode()).hexdigest()[:8], 16)
        tokens = 100 if request.sampling and arguments.get("long_on", "\0") in request.prompt else 1
        if "trace" in arguments:
            line = {"key": key, "tokens": tokens, "time": time.time(), "pid": os.getpid(), "weights": self.weights}
            line |= {"gpus": os.environ.get("CUDA_VISIBLE_DEVICES"), "raylet": os.getppid()}
            line |= {"prompt": request.prompt} if "says" in arguments else {}
            line |= {"threads": os.environ.get("OMP_NUM_THREADS"), "hub_token": os.environ.get("HF_TOKEN")}
            with Path(arguments["trace"]).open("a") as trace:
                trace.write(json.dumps(line) + "\n")
        self.answered += 1
        self.sink.count(1)
        if request.sampling:
            return self.sink.finish(
                Response(key, text=self.answer(request, number), finish_reason="stop", tokens=tokens)
            )
        broken = "nan_on" in arguments and arguments["nan_on"] in request.prompt
        logprob = math.nan if broken else -number / 2**28
        if "skills" in arguments:
            logprob = self.by_skill(request)
        return self.sink.finish(Response(key, logprob=logprob, is_greedy=number % 2 == 0, tokens=1))

    def answer(self, request, number):
        rules = json.loads(Path(self.arguments["says"]).read_text()) if "says" in self.arguments else []
        found = next((text for pattern, text in rules if re.search(pattern, request.prompt, re.DOTALL)), None)
        return str(number % 10) if found is None else found.replace("#", str(1 + number % 9))

    def by_skill(self, request):
        """Prompts differ in how hard they are, and each checkpoint sees that with a little noise of its own."""
        hardness, noise = (
            zlib.crc32(hashlib.md5(text.encode()).digest()) / 2**32
            for text in (request.prompt, self.weights + request.prompt)
        )
        if self.skill is None:
            return math.nan
        return -2 + (self.skill - hardness + (noise - 0.5) / 10) * request.continuation.endswith("A")

    def fail(self, request):
        if self.answered == 10 and self.first_time("die_once"):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.answered == 10 and self.first_time("hang_once"):
            print("entering the kernel", flush=True)
            ctypes.PyDLL(None).sleep(600)
        if self.shrink < self.arguments.get("fits_at", 0):
            bytearray(1 << 60)
        if "crash_on" in self.arguments and self.arguments["crash_on"] in request.prompt + request.continuation:
            raise RuntimeError("scripted crash")
