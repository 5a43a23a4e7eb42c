"""Runs a function on several real processes that form a gloo group."""

import logging
import multiprocessing
import os
import socket
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch.distributed", "pytest"])


@dataclass
class Outcome:
    value: object = None
    error: str = ""  # "TypeName: text"
    log: str = ""
    seconds: float = 0.0


class Reused(dist.Store):
    """A store that outlives its job: lazyload finds its old keys there, and gloo fresh ones."""

    alive = []  # noqa: RUF012  (torch does not keep a Python store alive)

    def __init__(self, store, attempt):
        super().__init__()
        self.store, self.attempt = store, attempt
        self.alive.append(self)

    def own(self, key):
        return key if "lazyload" in key else f"{self.attempt}/{key}"

    def set(self, key, value):
        self.store.set(self.own(key), value if isinstance(value, str) else bytes(value))

    def get(self, key):
        return self.store.get(self.own(key))

    def add(self, key, amount):
        return self.store.add(self.own(key), amount)

    def wait(self, keys, *timeout):
        self.store.wait(list(map(self.own, keys)), *timeout)


def free_port():
    """Left in TIME_WAIT, so that the kernel gives it to no other test, but a store can bind it."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()):
            server.accept()[0].close()
        return server.getsockname()[1]


def _main(function, rank, size, url, pipe, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    lines, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(handler.format(record))
    logging.getLogger("lazyload").addHandler(handler)
    dist.init_process_group("gloo", url, rank=rank, world_size=size)
    dist.barrier()
    outcome, started = Outcome(), time.monotonic()
    try:
        outcome.value = function(rank, *arguments)
    except BaseException as error:
        outcome.error = f"{type(error).__name__}: {error}"
    outcome.log, outcome.seconds = "\n".join(lines), time.monotonic() - started
    pipe.send(outcome)
    os._exit(0)  # at once, as a script's last line would: rank 0 takes the store with it


def run_ranks(function, *arguments, size=4, url=None, silent=(), seconds=120):
    """Each rank's outcome; None for one that was killed, or is in `silent`."""
    url = url or f"tcp://127.0.0.1:{free_port()}"
    processes, pipes = [], []
    for rank in range(size):
        ours, theirs = CONTEXT.Pipe()
        processes.append(
            CONTEXT.Process(target=_main, args=(function, rank, size, url, theirs, arguments))
        )
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    try:
        return [
            None if rank in silent else _receive(pipe, seconds) for rank, pipe in enumerate(pipes)
        ]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _receive(pipe, seconds):
    assert pipe.poll(seconds), "a rank hangs"
    try:
        return pipe.recv()
    except EOFError:
        return None
