"""Says what each event on the host is, from its category and its name."""

import enum
import re
from dataclasses import dataclass
from typing import NamedTuple

from flopsx.traces.reading.messages import CollectiveInfo, kind_of


class Role(enum.IntEnum):
    OP = enum.auto()
    LAUNCH = enum.auto()  # a call of the device's runtime or driver
    MODULE = enum.auto()
    REGION = enum.auto()
    NODE = enum.auto()  # of the autograd graph, in a backward pass
    ACCUMULATION = enum.auto()  # part of a backward pass that has no forward op of its own
    COLLECTIVE = enum.auto()
    MESSAGE = enum.auto()  # a back end's record of a collective
    STEP = enum.auto()
    UPDATE = enum.auto()  # an optimizer's step
    ZEROING = enum.auto()  # an optimizer's zero_grad()
    LOADING = enum.auto()
    COMPILING = enum.auto()
    CHECKPOINT = enum.auto()
    SUBCLASS = enum.auto()  # a tensor subclass or a mode handles the op around it
    OTHER = enum.auto()


class Inputs(NamedTuple):
    """The JSON text that describes an op's arguments."""

    sizes: bytes
    types: bytes
    values: bytes
    strides: bytes


@dataclass(slots=True, eq=False)
class Label:
    """What equal events share."""

    role: Role
    name: str
    inputs: Inputs | None = None
    message: CollectiveInfo | None = None


MODULE_PREFIX = "nn.Module: "
CHECKPOINT_SUFFIX = ": checkpoint"
ENGINE_PREFIX = "autograd::engine::evaluate_function: "

_OP = re.compile(r"(?!torch::|autograd::)\w+::\w+")
_TRITON = re.compile(r"triton_\w*|graph_\d+_cpp_fused\w*")
_TORCHS_RANGES = {
    Role.STEP: r"ProfilerStep[#*].*",
    Role.UPDATE: r"Optimizer\.step#.*",
    Role.ZEROING: r"Optimizer\.zero_grad#.*",
    Role.LOADING: r"enumerate\((DataLoader|DataPipe)\)#.*",
    Role.COMPILING: r"(_compile.compile_inner|entire_frame_compile|compile_fx\S*) \(dynamo_timed\)",
    Role.MESSAGE: r"(nccl|gloo|xccl|ucc|mpi):\w.*|record_param_comms",
    Role.ACCUMULATION: rf"({ENGINE_PREFIX})?torch::autograd::AccumulateGrad"
    r"|torch\.distributed\.ddp\..*|(FSDP::|FullyShardedDataParallel\.)\w*_backward.*",
    Role.SUBCLASS: r"PythonSubclass|PythonDispatchMode",
    Role.OTHER: r"(Distributed|FullySharded)?DataParallel\..*|FSDP::.*|## Call CompiledFxGraph.*"
    r"|.* \(dynamo_timed\)|Torch-Compiled Region.*|IterDataPipe#.*|detach_?",
}
_TORCHS_RANGE = re.compile("|".join(f"(?P<{r.name}>{each})" for r, each in _TORCHS_RANGES.items()))
_COMPILED = re.compile(r"## Call CompiledFxGraph|Torch-Compiled Region|CompiledFunction")


def label_of(name: str, may_be_range: bool, is_node: bool) -> Label:
    """Labels an op or a range. `is_node` says that the event names a forward thread."""
    if found := _TORCHS_RANGE.fullmatch(name):
        return Label(Role[str(found.lastgroup)], name)
    if is_node or name.startswith(ENGINE_PREFIX):
        return Label(Role.NODE, name)
    if name.startswith("c10d::") and kind_of(name):
        return Label(Role.COLLECTIVE, name)
    if _OP.fullmatch(name):
        return Label(Role.OP, name)
    if _TRITON.fullmatch(name):
        return Label(Role.OP, f"inductor::{name}")
    return Label(Role.REGION if may_be_range else Role.OTHER, name)


def is_compiled_call(label: Label) -> bool:
    return bool(_COMPILED.match(label.name))
