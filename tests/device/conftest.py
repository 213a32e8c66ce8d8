"""A simulated device changes torch for the rest of a process, so its tests get one of their own."""

import os

import pytest
import torch

from tests.device.simulator import Simulator

KIND = os.environ.get("FLOPSX_SIMULATOR")
collect_ignore_glob = ["test_in_own_process.py", "test_cupti_*.py"] if KIND else ["test_on_*.py"]
if KIND == "cuda":  # Dynamo asks more of CUDA than the stand-in has
    collect_ignore_glob.append("test_on_compiled.py")
_simulator = Simulator(KIND) if KIND else None


@pytest.fixture
def sim():
    # The host takes no time unless a test says so, however busy the machine that runs it is.
    _simulator.reset()
    _simulator.share_clock()
    _simulator.kernels_take(mm=4, addmm=5, tanh=1, tanh_backward=2, sum=0.5)
    yield _simulator
    assert _simulator.violations() == []


class Graph:
    def replay(self):
        torch.cuda.CUDAGraph.replay(self)


@pytest.fixture
def capture(sim, monkeypatch):
    """Gives a function that captures a call as `torch.cuda.graph` would, and returns the graph."""
    for name, method in sim.graph_methods().items():
        monkeypatch.setattr(torch.cuda.CUDAGraph, name, method)

    def captured(function):
        graph = Graph()
        with sim.side_stream():
            torch.cuda.CUDAGraph.capture_begin(graph)
            function()
            torch.cuda.CUDAGraph.capture_end(graph)
        return graph

    return captured


@pytest.fixture
def all_reduce(sim):
    """Gives a collective that runs NCCL's kernel for so many milliseconds on the current stream."""
    with torch.library._scoped_library("c10d", "FRAGMENT") as library:
        library.define("allreduce_sim(Tensor[] tensors, str process_group, float ms) -> ()")
        library.impl(
            "allreduce_sim",
            lambda _, __, ms: sim.launch_unseen(ms, "ncclDevKernel_AllReduce(ncclDevComm*)"),
            "CompositeExplicitAutograd",
        )
        yield lambda x, milliseconds: torch.ops.c10d.allreduce_sim([x], "", milliseconds)
