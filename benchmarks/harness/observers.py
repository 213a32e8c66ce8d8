"""flopsx in each of its modes, and its peers. Each leaves plain torch behind when it ends."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

import flopsx
from benchmarks.harness.hook_profiler import HookProfiler


def _nothing() -> None:
    pass


class Observing(NamedTuple):
    end_step: Callable[[], object] = _nothing
    report: Callable[[], object] | None = None  # called last, before the observer ends
    # Is told how long the other fork's turn took, which is no part of this job's steps.
    leave_out: Callable[[float], object] = float


@contextmanager
def control(model: nn.Module) -> Iterator[Observing]:
    yield Observing()


@contextmanager
def running(model: nn.Module, **options: Any) -> Iterator[Observing]:
    with flopsx.profile(model, **options) as profiler:
        leave_out = profiler._source.context.clock.drop_seconds
        yield Observing(profiler.step, lambda: str(profiler.result()), leave_out)
    flopsx.uninstall()


@contextmanager
def stopped(model: nn.Module, uninstalled: bool) -> Iterator[Observing]:
    with flopsx.profile(model):
        pass
    if uninstalled:
        flopsx.uninstall()
    yield Observing()
    flopsx.uninstall()


@contextmanager
def hooks(model: nn.Module) -> Iterator[Observing]:
    profiler = HookProfiler(model)
    yield Observing(report=profiler.report)
    profiler.remove()


@contextmanager
def deepspeed(model: nn.Module) -> Iterator[Observing]:
    from deepspeed.profiling.flops_profiler import FlopsProfiler

    # It leaves some of its patches behind, which would slow the baseline down.
    owners = (torch, torch.Tensor, nn.functional)
    before = [dict(vars(owner)) for owner in owners]
    profiler = FlopsProfiler(model)
    profiler.start_profile()
    yield Observing(report=lambda: profiler.print_model_profile(output_file=os.devnull))
    profiler.end_profile()
    for owner, attributes in zip(owners, before, strict=True):
        for name, value in list(vars(owner).items()):
            if name not in attributes and owner is torch.Tensor:
                delattr(owner, name)
            elif attributes.get(name, value) is not value:
                setattr(owner, name, attributes[name])


@contextmanager
def torch_profiler(model: nn.Module, **options: bool) -> Iterator[Observing]:
    profiler = torch.profiler.profile(with_flops=True, **options)
    stop = [profiler.stop]

    def report() -> str:
        stop.pop()()
        return profiler.key_averages().table()

    profiler.start()
    yield Observing(report=report)
    if stop:
        profiler.stop()


@contextmanager
def flop_counter(model: nn.Module) -> Iterator[Observing]:
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as mode:
        yield Observing(report=mode.get_table)


@contextmanager
def mem_tracker(model: nn.Module) -> Iterator[Observing]:
    from torch.distributed._tools.mem_tracker import MemTracker

    tracker = MemTracker()
    tracker.track_external(model)
    with tracker:  # it refuses a second step unless its modules' figures are reset
        yield Observing(tracker.reset_mod_stats, lambda: tracker.get_tracker_snapshot("peak"))


# After how many steps an observer repeats itself, if not after each.
PERIODS = {"flopsx-every-20": 20}
OBSERVERS: dict[str, Callable[[nn.Module], AbstractContextManager[Observing]]] = {
    "control": control,
    "flopsx": running,
    "flopsx-modules": partial(running, detail="module"),
    "flopsx-timeline": partial(running, timeline=10),
    "flopsx-lines": partial(running, lines=True),
    "flopsx-memory": partial(running, memory=True),
    "flopsx-every-20": partial(running, every=PERIODS["flopsx-every-20"]),
    "flopsx-auto": partial(running, every="auto"),
    "flopsx-stopped": partial(stopped, uninstalled=False),
    "flopsx-uninstalled": partial(stopped, uninstalled=True),
    "python-hooks": hooks,
    "deepspeed": deepspeed,
    "torch-profiler": torch_profiler,
    "torch-profiler-memory": partial(torch_profiler, profile_memory=True),
    "flop-counter": flop_counter,
    "mem-tracker": mem_tracker,
}
