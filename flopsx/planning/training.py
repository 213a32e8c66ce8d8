"""Runs one pass or one training step on the meta device, and tracks its memory."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flopsx.capture.memory.allocations import Allocations
from flopsx.capture.modules.contents import tensors_in
from flopsx.facade import Profile
from flopsx.planning.editing import accumulated
from flopsx.planning.job import PreparedModel
from flopsx.planning.optimizer import FusedOptimizer
from flopsx.planning.strategies.data_parallel import Unit, parallel_for
from flopsx.planning.strategies.pipeline import StageEnd
from flopsx.profiler import Profiler


class Step(NamedTuple):
    profile: Profile
    units: list[Unit]


def run_step(job: PreparedModel) -> Step:
    """Profiles one step. This changes the model, which cannot be used for another run."""
    model, request, optimizer = job.model, job.request, None
    parallel = parallel_for(model, request)
    with torch.set_grad_enabled(request.train), Profiler(model, skip=1, memory=True) as profiler:
        # These are made in the skipped step, so that they add memory but no ops.
        inputs = job.inputs()
        parallel.allocate(profiler._source.context.probe(Allocations).hold)
        if request.optimizer and any(each.requires_grad for each in model.parameters()):
            optimizer = FusedOptimizer(model, request, parallel)
        profiler.step()

        with job.running():
            passes = [_forward(job, inputs) for _ in range(job.cut.in_flight if job.cut else 1)]
            if request.train:
                parallel.before_backward()
                job.traffic.is_backward = True
                _backward(passes.pop())
        del passes
        parallel.after_backward()
        if optimizer:
            optimizer.step()
        profiler.step()
    profile = accumulated(job.finished(profiler.result()), request.accumulate)
    profile = replace(profile, collectives=(*profile.collectives, *parallel.collectives()))
    return Step(profile, parallel.units)


def _forward(job: PreparedModel, inputs: Mapping[str, Any]) -> list[Tensor]:
    """Returns the tensors to run backward from: only the loss if there is one, as in training."""
    try:
        output = job.forward(inputs)
    except StageEnd as end:
        output = end.args
    else:
        if job.cut and not job.cut.is_last:
            raise ValueError("the model does not run its blocks in turn, so it has no stages")
    if isinstance(output, Mapping):
        output = list(output.values()) if output.get("loss") is None else output["loss"]
    roots = [each for each in tensors_in(output) if each.requires_grad]
    if job.request.train and not roots:
        raise ValueError("nothing that the model returned needs a gradient")
    return roots


def _backward(roots: list[Tensor]) -> None:
    # Given tensors, backward() would turn off the job's modes, which checkpoints need.
    edges = [torch.autograd.graph.get_gradient_edge(root) for root in roots]
    torch.autograd.backward(edges, [torch.ones_like(root) for root in roots])
