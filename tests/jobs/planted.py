"""Ranks that train together, until the last one meets the faults that the arguments name.

A fault lasts until a file of its name exists. The ranks are forked, so that torch loads only once.
"""

import ctypes
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import distributed as dist
from torch import nn

RANKS, FAULTS = int(sys.argv[1]), sys.argv[2:]
fault = None


def hold(name):
    while fault == name and not Path(name).exists():
        time.sleep(0.05)  # line of the hold


class Slow(nn.Linear):
    def forward(self, x):
        hold("forward")
        y = super().forward(x)
        if y.requires_grad:
            y.register_hook(lambda _: hold("backward"))
        return y


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            hold("loader")
            yield torch.ones(8)


class Checkpoint:
    def __reduce__(self):
        time.sleep(3)
        return list, ()


def meet_fault(model):
    if fault == "mismatch":
        dist.broadcast(torch.ones(4), 0)
    if fault == "death":
        if not os.fork():  # keeps the sockets open, so that the others wait as under NCCL
            time.sleep(60)
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "lock":
        ctypes.PyDLL(None).sleep(60)
    if fault == "saving":
        torch.save(Checkpoint(), os.devnull)
    if fault == "evaluation":
        with torch.no_grad():
            model.eval()(torch.ones(8))
            time.sleep(3)
        model.train()
    if fault == "compiling":
        torch.compile(lambda x: x + 1, backend=lambda f, _: (time.sleep(3), f)[1])(torch.ones(1))
    if fault in ("saving", "compiling"):
        time.sleep(0.3)  # the time before this must not make it a hang


def train(rank):
    global fault
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), None, RANKS, rank)
    pair = [dist.new_group([first, first + 1]) for first in range(0, RANKS, 2)][rank // 2]
    model = nn.Sequential(nn.Linear(8, 8), Slow(8, 8))
    optimizer = torch.optim.SGD(model.parameters())
    batches = iter(torch.utils.data.DataLoader(Batches(), batch_size=4))
    for name in (each for last in FAULTS for each in (None, None, None, last)):
        fault = name if rank == RANKS - 1 else None
        meet_fault(model)
        model(next(batches)).sum().backward()
        dist.all_reduce(model[0].weight.grad, group=pair) if RANKS > 2 else None
        dist.all_reduce(model[1].weight.grad)
        optimizer.step()
        if name and Path(name).exists():  # lets the launcher see that the job goes on
            while not Path(f"{name}.over").exists():
                model[0](torch.ones(8))
                time.sleep(0.05)


if __name__ == "__main__":
    torch.optim.SGD([torch.ones(1)])  # imports Dynamo
    ranks = [
        multiprocessing.get_context("fork").Process(target=train, args=[rank])
        for rank in range(RANKS)
    ]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
