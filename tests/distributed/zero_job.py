"""Trains with real DeepSpeed engines. test_zero.py checks what it returns."""

import contextlib
import io
import itertools
import json
import sys
import types
from pathlib import Path
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from torch import nn

import flopsx
import flopsx.deepspeed
from tests.distributed.launch import serve
from tests.distributed.models import error_of, faulty, sound
from tests.helpers import Calls, batch, linear

# DeepSpeed would otherwise compile its shared-memory collectives, which only inference uses.
deepspeed.ops.__compatible_ops__ = {}


def make_engine(make_model, stage, *, zero=None, section=None, in_file=False, **settings):
    torch.manual_seed(0)
    model = make_model()
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.1, "torch_adam": True}},
        "zero_optimization": {
            "stage": stage,
            "stage3_param_persistence_threshold": 0,
            "reduce_bucket_size": 1000,
            "allgather_bucket_size": 1000,
            **(zero or {}),
        },
        "flops_profiler": {"enabled": True, **(section or {})},
        **settings,
    }
    if in_file:
        path = Path(sys.argv[1], f"config{dist.get_rank()}.json")
        path.write_text("// a comment\n" + json.dumps(config))
        config = str(path)
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def train(engine, *, backward=None, after_step=lambda: None):
    losses = []
    for _ in range(3):
        for _ in range(engine.gradient_accumulation_steps()):
            loss = engine(batch()).square().mean()
            (backward or engine.backward)(loss)
            engine.step()
            losses.append(loss.item())
        after_step()
    return losses


def attached(engine, **options):
    profiler = flopsx.deepspeed.attach(engine)
    assert flopsx.deepspeed.attach(engine) is profiler
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        losses = train(engine, **options)
    root = profiler.profile[""]
    return {
        "report": printed.getvalue(),
        "losses": losses,
        "figures": [profiler.params, profiler.macs, root.backward.macs],
        "unused": profiler.profile.unused_parameters,
    }


def with_evaluations():
    engine = make_engine(sound, 2)

    def evaluate():
        engine.eval()
        with torch.no_grad():
            engine(batch())
        engine(batch())
        engine.train()

    return attached(engine, after_step=evaluate)


def with_a_scripted_clock():
    """Each of the engine's calls takes one second."""
    clock = types.SimpleNamespace(perf_counter=itertools.count().__next__)
    with mock.patch("flopsx.integrations.deepspeed.engine.time", clock):
        return attached(make_engine(sound, 2))


def with_experts():
    def make():
        experts = MoE(8, linear(8, 8), num_experts=2, ep_size=2, min_capacity=1)
        return Calls(lambda self, x: self.moe(x)[0], moe=experts)

    return attached(make_engine(make, 0))


def unused_under_profile(make_model, stage):
    engine = make_engine(make_model, stage, section={"enabled": False})
    with flopsx.profile(engine) as profiler:
        train(engine, after_step=profiler.step)
    return profiler.result().unused_parameters


def saved_profile(stage):
    engine = make_engine(sound, stage, section={"enabled": False})
    with flopsx.profile(engine) as profiler:
        train(engine, after_step=profiler.step)
    profiler.result().save(Path(sys.argv[1], f"zero{stage}.rank{dist.get_rank()}.json"))


def tied():
    model = nn.Sequential(linear(8, 8), linear(8, 8))
    model[1].weight = model[0].weight
    return model


def main():
    deepspeed.init_distributed(dist_backend="gloo")
    found = {}
    for stage in (0, 2, 3):
        found[f"stage {stage}"] = attached(make_engine(sound, stage, in_file=stage == 2))
        found[f"plain {stage}"] = train(make_engine(sound, stage, section={"enabled": False}))
    found["first step"] = attached(make_engine(sound, 2, section={"profile_step": 0}))
    found["tensor backward"] = attached(make_engine(sound, 2), backward=torch.Tensor.backward)
    found["evaluations"] = with_evaluations()
    found["clock"] = with_a_scripted_clock()
    found["tied"] = attached(make_engine(tied, 3))
    found["experts"] = with_experts()

    found["default policy"] = attached(make_engine(faulty, 2))
    found["ignore"] = attached(make_engine(faulty, 2, zero={"ignore_unused_parameters": True}))
    # With offloading, ZeRO-2 asserts in its first update.
    strict = {"ignore_unused_parameters": False, "offload_optimizer": {"device": "cpu"}}
    options = {"zero": strict, "zero_force_ds_cpu_optimizer": False}
    found["bare"] = error_of(train, make_engine(faulty, 2, **options))
    engine = make_engine(faulty, 2, **options)
    found["raise"] = [error_of(attached, engine), engine.global_steps]
    engine = make_engine(faulty, 2, section={"enabled": False}, **options)
    with contextlib.suppress(RuntimeError), flopsx.profile(engine, unused_parameters="raise"):
        found["raise in a profile"] = error_of(train, engine)
    found["strict and sound"] = attached(
        make_engine(sound, 2, zero={"ignore_unused_parameters": False})
    )
    for stage in (2, 3):
        found[f"profile {stage}"] = [unused_under_profile(each, stage) for each in (faulty, sound)]
        saved_profile(stage)
    dist.barrier()
    return found


if __name__ == "__main__":
    serve(main)
