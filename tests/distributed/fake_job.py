"""Ranks of Llama 3 70B on 64 ranks, 8-way FSDP by 8-way tensor parallelism, with no weights.

Each is played in turn in this process. The folder and the ranks are its arguments.
"""

import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

import flopsx
from benchmarks.harness.large_model import llama_3_70b

TOKENS = 8192
META = torch.device("meta")


def profile_rank(rank):
    dist.init_process_group("fake", rank=rank, world_size=64, store=FakeStore())
    mesh = init_device_mesh("cpu", (8, 8), mesh_dim_names=("data", "tensor"))
    model = llama_3_70b()
    columns = ("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj")
    plan = dict.fromkeys(columns, ColwiseParallel())
    plan |= dict.fromkeys(("self_attn.o_proj", "mlp.down_proj"), RowwiseParallel())
    for layer in model.model.layers:
        parallelize_module(layer, mesh["tensor"], plan, src_data_rank=None)
        fully_shard(layer, mesh=mesh["data"])
    fully_shard(model, mesh=mesh["data"])
    # FSDP would refuse weights on the meta device, and gather them into real memory.
    for module in (*model.model.layers, model):
        group = module._get_fsdp_state()._fsdp_param_group
        group._validate_no_meta_params = lambda: None
        for holder in (module._get_fsdp_state(), group, *group.fsdp_params):
            holder.device = META
    ids = torch.zeros(1, TOKENS, dtype=torch.long, device=META)
    # It also looks for the device's streams as torch.<device>, and the CPU's do nothing.
    with (
        mock.patch.object(torch, "meta", torch.cpu, create=True),
        mock.patch.object(_fsdp_collectives, "record_grad_output_stream", create=True),
        flopsx.profile(model) as profiler,
    ):
        model(ids, labels=ids).loss.backward()
    dist.destroy_process_group()
    return profiler.result()


if __name__ == "__main__":
    for number in sys.argv[2:]:
        profile_rank(int(number)).save(Path(sys.argv[1], f"p.rank{number}.json"))
