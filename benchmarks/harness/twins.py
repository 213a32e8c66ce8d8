"""Two forks of this process, one plain and one observed, that take steps in turn.

A shared machine changes speed many times a second, so only steps that are next to each other can be
compared. Installing and removing an observer takes longer than that. Forks have the same code and
weights at the same addresses, and the plain one never has a tap.
"""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import torch

from benchmarks.harness.observers import OBSERVERS
from benchmarks.harness.workloads import Workload

MakeWorkload = Callable[[], Workload]


def _serve(pipe: Connection, make: MakeWorkload, observer: str, device: str) -> None:
    torch.set_num_threads(1)  # after a fork, autograd's threads would race to renew torch's pool
    workload = make()
    wait = (lambda: None) if device == "cpu" else torch.accelerator.synchronize
    with OBSERVERS[observer](workload.model) as observing:
        paused = time.perf_counter()
        while True:
            pipe.recv()
            observing.leave_out(time.perf_counter() - paused)
            started = time.perf_counter()
            workload.step()
            observing.end_step()
            wait()
            paused = time.perf_counter()
            pipe.send(paused - started)


@contextlib.contextmanager
def twin(make: MakeWorkload, observer: str, device: str) -> Iterator[Callable[[], float]]:
    """Gives a function that has the fork take one step, and returns its seconds."""
    forking = multiprocessing.get_context("fork")
    ours, theirs = forking.Pipe()
    process = forking.Process(target=_serve, args=(theirs, make, observer, device))
    process.start()
    theirs.close()

    def step() -> float:
        ours.send(None)
        return float(ours.recv())

    try:
        yield step
    finally:
        process.kill()  # some observers take many seconds to stop
        process.join()
