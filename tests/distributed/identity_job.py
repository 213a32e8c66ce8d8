"""Collectives on the world and on two subgroups. test_collective_identity.py reads the files."""

import sys

import torch
import torch.distributed as dist

import flopsx
from tests.distributed.launch import serve


def main():
    dist.init_process_group("gloo")
    rank, x = dist.get_rank(), torch.ones(4)
    world, pair = dist.group.WORLD, dist.new_group([0, 1])
    alone = [dist.new_group([each]) for each in range(2)][rank]
    groups = {"world": world, "pair": pair, "alone": alone}
    for _ in range(3):
        dist.all_reduce(x)

    def save(profile, name):
        profile.save(f"{sys.argv[1]}/{name}.rank{rank}.json")

    counts = []
    with flopsx.profile() as profiler:
        for step in range(2):
            dist.all_reduce(x)
            for _ in range(2):
                dist.broadcast(x, 0, group=pair)
            dist.all_reduce(x, group=pair, async_op=True).wait()
            dist.all_reduce(x, group=alone)
            profiler.step()
            save(profiler.window(), f"window{step}")
            counts.append({k: each._get_sequence_number_for_group() for k, each in groups.items()})
        (dist.recv if rank else dist.send)(x, 1 - rank)
        profiler.step()
    save(profiler.result(), "whole")
    names = {key: group.group_name for key, group in groups.items()}
    dist.barrier()
    dist.destroy_process_group()
    return {"names": names, "counts": counts}


if __name__ == "__main__":
    serve(main)
