"""DDP with a buffer, and one rank whose data comes late. It runs as part of ddp_job.py."""

import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

import flopsx
from tests.distributed.models import sound
from tests.helpers import batch


def late(sample):
    time.sleep(0.2 * dist.get_rank())
    return sample


def train(name, model, steps, micro_batches=1):
    with flopsx.profile(model, skip=2) as profiler:
        for x in steps:
            for _ in range(micro_batches):
                model(x).sum().backward()
            profiler.step()
    profiler.result().save(f"{sys.argv[1]}/{name}{dist.get_rank()}.json")


def save_profiles():
    model = sound()
    model.register_buffer("frequencies", torch.ones(8))
    train("late", DDP(model), DataLoader([batch()] * 6, batch_size=None, collate_fn=late))
    train("accumulating", DDP(sound()), map(late, [batch()] * 4), micro_batches=3)
