"""Compares the time that flopsx reports for a module with the same module timed without it."""

import statistics
import time
from typing import Any

import torch
from torch import nn

import flopsx
from benchmarks.harness.workloads import WORKLOADS, Workload

_MODULES = {
    "tiny-infer": ["model.layers.8", "model.layers.8.mlp", "model.layers.8.mlp.up_proj"],
    "gpt2-infer": ["transformer.h.6", "transformer.h.6.attn", "transformer.h.6.mlp.c_fc"],
}
_PAIRS = 30


def _alone(workload: Workload, module: nn.Module) -> float:
    """A stopwatch around that one module, in its place in the model so that caches are the same."""
    call, seconds = module._call_impl, []

    def timed(*args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        output = call(*args, **kwargs)
        seconds.append(time.perf_counter() - started)
        return output

    flopsx.uninstall()
    module._call_impl = timed
    for _ in range(1 + workload.steps_per_block):
        workload.step()
    del module._call_impl
    return statistics.mean(seconds[1:])


def _reported(workload: Workload, name: str) -> float:
    with flopsx.profile(workload.model) as profiler:
        workload.step()
        before = profiler.result()[name].forward.host_seconds
        for _ in range(workload.steps_per_block):
            workload.step()
    return (profiler.result()[name].forward.host_seconds - before) / workload.steps_per_block


def main() -> None:
    torch.set_num_threads(1)
    print("\n| workload | module | alone, us | reported / alone |\n|---|---|---|---|")
    for workload_name, names in _MODULES.items():
        workload = WORKLOADS[workload_name]("cpu")
        for name in names:
            module = workload.model.get_submodule(name)
            pairs = [(_alone(workload, module), _reported(workload, name)) for _ in range(_PAIRS)]
            alone = statistics.median(plain for plain, _ in pairs)
            ratio = statistics.median(reported / plain for plain, reported in pairs)
            print(f"| {workload_name} | {name} | {alone * 1e6:,.1f} | {ratio:.3f} |")


if __name__ == "__main__":
    main()
