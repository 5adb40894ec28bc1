"""Speaks the pool's protocol without Ray, for tests of the driver's logic. Its workers and engines are the real ones.

It knows of no deadlines, nodes or killed workers. A test of those is marked `ray`, and gets the real pool.
"""

import contextlib
import functools
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
from queue import SimpleQueue

from evalsweep.tasks.errors import InputError
from evalsweep.workers import devices
from evalsweep.workers.actor import Worker
from evalsweep.workers.messages import Arrange, Arranged, Connect, PoolFailed
from evalsweep.workers.placement import Node, place
from evalsweep.workers.pool.shards import SharedShards
from evalsweep.workers.pool.slot import Slot
from evalsweep.workers.pool.watchdog import Watchdog
from evalsweep.workers.process import child


class LocalSlot(Slot):
    """Keeps the real slot's rules for commands and losses. Its actor is a connection to a worker's process."""

    def stop(self):
        actor, self._actor, self._engine = self._actor, None, None
        self._watchdog = Watchdog(self._deadlines)
        if actor:
            process, _ = actor
            process.kill()
            process.join()

    def _exchange(self, commands, shards):
        if not (self._actor or commands):
            return []
        self._actor, self._node = self._actor or self._start(self._number), "local"
        _, connection = self._actor
        connection.send((commands, self._patience(commands), shards))
        for event in (events := connection.recv()):
            self._watchdog.received(event)
        return events

    def _diagnose(self, error):
        os._exit(1)


def work(number, connection, scratch):
    child.die_with_parent()
    worker = Worker(number, {}, scratch, None)
    while True:
        commands, patience, shards = connection.recv()
        connection.send(worker.exchange(commands, patience, **shards))


def start_worker(scratch, number):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    with theirs:
        (process := context.Process(target=work, args=(number, theirs, scratch))).start()
    return process, ours


def relay(events, driver):
    with contextlib.suppress(OSError):
        while True:
            driver.send(events.get())


def main():
    driver, events, slots, scratch = child.connect(), SimpleQueue(), {}, tempfile.mkdtemp(prefix="local-pool-")
    shards = SharedShards(lambda buffer: buffer)
    threading.Thread(target=relay, args=(events, driver), daemon=True).start()
    with contextlib.suppress(EOFError, OSError):
        while (message := driver.recv()) is not None:
            match message:
                case Connect(address):
                    assert address is None, "mark this test `ray`"
                case Arrange(workers, gpus_each, deadlines):
                    try:
                        placement = place([Node(devices.cores(), 0)], workers, gpus_each)
                        events.put(Arranged(placement.workers, placement.nodes))
                    except InputError as error:
                        events.put(PoolFailed(error, refused=True))
                case _:
                    if message.worker not in slots:
                        start = functools.partial(start_worker, scratch)
                        slots[message.worker] = LocalSlot(message.worker, deadlines, start, shards, events.put)
                    slots[message.worker].commands.put(message)
    shutil.rmtree(scratch, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
