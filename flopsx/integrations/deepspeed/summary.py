"""The report's first part: the totals of the model, and of the training step if there was one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from flopsx.capture.modules.parameters import logical_count
from flopsx.facade import Profile
from flopsx.integrations.deepspeed.figures import Figures
from flopsx.integrations.deepspeed.units import (
    DEFAULT_PRECISION,
    duration_to_string,
    flops_to_string,
    macs_to_string,
    number_to_string,
    params_to_string,
)

_Lines = Iterator[tuple[str, object]]


@dataclass(slots=True)
class StepTimes:
    """The seconds of an engine's calls. A zero means that the profile's own time is used."""

    forward: float = 0.0
    backward: float = 0.0
    step: float = 0.0
    micro_batches: int = 0


def summary(profile: Profile, root: Figures, engine: Any, times: StepTimes) -> list[str]:
    lines = [
        *(() if engine is None else _layout(engine, times)),
        *_parameters(root, engine),
        *_forward(root, engine, times),
        *_training(profile, root, engine, times),
    ]
    mark = " (lower bound)" * profile.analysis.is_lower_bound
    return [
        f"{label + ':':<71} {value}{mark * ('FLOPS' in label)}".rstrip() for label, value in lines
    ]


def rate(flops: float, seconds: float) -> str:
    return flops_to_string(flops / seconds if seconds else 0)


def has_expert_tensor_parallelism(model: nn.Module) -> bool:
    return any(getattr(each, "enable_expert_tensor_parallelism", False) for each in model.modules())


def _layout(engine: Any, times: StepTimes) -> _Lines:
    yield "world size", engine.world_size
    # Sequence parallelism leaves `dp_world_size` unset.
    yield "data parallel size", engine.dp_world_size or engine.seq_dp_world_size
    yield "model parallel size", engine.mp_world_size
    yield "batch size per GPU", engine.train_micro_batch_size_per_gpu()
    if times.micro_batches > 1:
        yield "micro-batches (all figures are their sum)", times.micro_batches
    if engine.has_moe_layers:
        yield "expert tensor parallelism enabled", _expert_slices(engine) > 1


def _expert_slices(engine: Any) -> int:
    return engine.mp_world_size if has_expert_tensor_parallelism(engine.module) else 1


def _parameters(root: Figures, engine: Any) -> _Lines:
    yield "params per GPU", params_to_string(root.params)
    here = everywhere = 0
    if engine is not None and engine.has_moe_layers:
        for parameter in engine.module.parameters():
            if group := re.fullmatch(r"ep_size_(\d+)", getattr(parameter, "group_name", "")):
                here += logical_count(parameter)
                everywhere += logical_count(parameter) * int(group[1])
        everywhere *= _expert_slices(engine)
    shared = (root.params - here) * (1 if engine is None else engine.mp_world_size)
    if everywhere:
        yield "params of model", params_to_string(shared + everywhere)
        yield "   non-expert params of model", params_to_string(shared)
        yield "   expert params of model", params_to_string(everywhere)
    else:
        yield "params of model = params per GPU * mp_size", params_to_string(shared)


def _forward(root: Figures, engine: Any, times: StepTimes) -> _Lines:
    seconds = times.forward or root.seconds
    whole = root.flops * (1 if engine is None else engine.mp_world_size)
    yield "fwd MACs per GPU", macs_to_string(root.macs)
    if times.micro_batches > 1:
        yield "fwd MACs per micro-batch", macs_to_string(root.macs / times.micro_batches)
    yield "fwd flops per GPU", number_to_string(root.flops)
    yield "fwd flops of model = fwd flops per GPU * mp_size", number_to_string(whole)
    yield "fwd latency", duration_to_string(seconds)
    yield "fwd FLOPS per GPU = fwd flops per GPU / fwd latency", rate(root.flops, seconds)


def _training(profile: Profile, root: Figures, engine: Any, times: StepTimes) -> _Lines:
    model, total = profile[""], profile.total
    cost = model.backward + model.recompute
    if not (cost.flops or cost.seconds or times.backward):
        return
    flops = cost.flops or 0
    both = root.flops + flops
    forward = times.forward or root.seconds
    backward = times.backward or (total.backward + total.recompute).seconds or 0.0
    yield "bwd MACs per GPU", macs_to_string(cost.macs or 0)
    if model.recompute.flops:
        yield "   of which recomputed", macs_to_string(model.recompute.macs or 0)
    yield "bwd flops per GPU", number_to_string(flops)
    yield "bwd latency", duration_to_string(backward)
    yield "bwd FLOPS per GPU = bwd flops per GPU / bwd latency", rate(flops, backward)
    yield "fwd+bwd FLOPS per GPU = fwd+bwd flops / fwd+bwd latency", rate(both, forward + backward)
    if not (step := times.step or total.optimizer.seconds):
        return
    iteration = forward + backward + step
    yield "step latency", duration_to_string(step)
    yield "iter latency", duration_to_string(iteration)
    yield "FLOPS per GPU = fwd+bwd flops / iter latency", rate(both, iteration)
    if engine is not None and (micro_batches := times.micro_batches or model.calls):
        per_micro_step = engine.train_batch_size() / engine.gradient_accumulation_steps()
        yield "samples/second", round(per_micro_step * micro_batches / iteration, DEFAULT_PRECISION)
