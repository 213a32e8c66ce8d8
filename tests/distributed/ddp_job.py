"""Trains under DistributedDataParallel. test_ddp.py checks what it returns and saves."""

import contextlib
import io
import warnings

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import flopsx
from flopsx.deepspeed import from_config
from tests.distributed import slow_loader_job
from tests.distributed.launch import serve
from tests.distributed.models import error_of, faulty, sound
from tests.helpers import Calls, batch, linear


def train(model, profiler=None, *, marked=True, inputs=()):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with profiler or contextlib.nullcontext():
        for _ in range(3):
            with model.no_sync():
                model(batch(), *inputs).sum().backward()
            model(batch(), *inputs).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if profiler and marked:
                profiler.step()


def unused(model, policy="report", inputs=()):
    profiler = flopsx.profile(model, unused_parameters=policy)
    train(model, profiler, inputs=inputs)
    return profiler.result().unused_parameters


def raised(make_profiler, **options):
    model = DDP(faulty())
    return error_of(train, model, make_profiler(model), **options)


def checkpointed(reentrant):
    def forward(self, x):
        return checkpoint(self.b, self.a(x), use_reentrant=reentrant)

    return Calls(forward, a=linear(), b=linear(16, 2), frozen=linear().requires_grad_(False))


def main():
    dist.init_process_group("gloo")
    slow_loader_job.save_profiles()
    found = {"bare": raised(lambda _: None)}
    for marked in (True, False):
        found[f"raise marked={marked}"] = raised(
            lambda model: flopsx.profile(model, unused_parameters="raise"), marked=marked
        )
    config = {"flops_profiler": {"enabled": True}}
    strict = config | {"zero_optimization": {"ignore_unused_parameters": False}}
    found["raise config"] = raised(lambda model: from_config(model, strict))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found["after warning"] = raised(lambda m: flopsx.profile(m, unused_parameters="warn"))
    found["warnings"] = [str(each.message) for each in caught if "flopsx" in str(each.message)]

    found["allowed"] = unused(DDP(faulty(), find_unused_parameters=True))
    branching = Calls(
        lambda self, x, on: self.b(self.a(x)) if on else self.a(x), a=linear(), b=linear(16, 2)
    )
    found["one rank"] = unused(
        DDP(branching, find_unused_parameters=True), inputs=(dist.get_rank() == 0,)
    )
    found["sound"] = [
        unused(DDP(model, **options), "raise")
        for model, options in [
            (sound(), {}),
            (sound(), {"gradient_as_bucket_view": True}),
            (checkpointed(True), {}),
            (checkpointed(False), {}),
        ]
    ]
    model = DDP(sound())
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        train(model, from_config(model, config))
    found["report"] = printed.getvalue()
    dist.barrier()
    dist.destroy_process_group()
    return found


if __name__ == "__main__":
    serve(main)
