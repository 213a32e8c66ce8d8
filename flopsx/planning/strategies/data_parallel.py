"""Emulates one GPU of a data-parallel job: its shards, its buffers and its collectives.

The model's own tensors keep their shapes. FSDP's buffers are allocated and freed when `fully_shard`
would.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from flopsx.capture.meta.tensors import set_storage_bytes
from flopsx.capture.modules.contents import tensors_in
from flopsx.planning.request import Request
from flopsx.planning.strategies.blocks import blocks_of, expert_parameters
from flopsx.planning.strategies.traffic import collective
from flopsx.result.grouping import grouped
from flopsx.result.ranks import Collective

_BUCKET_BYTES = 25 * 2**20


class Hold(Protocol):
    """Tells the profiler that a tensor is a module's memory of a kind, lasting or gathered."""

    def __call__(self, module: nn.Module, kind: str, tensor: Tensor, is_gathered: bool) -> None: ...


class Weights(NamedTuple):
    """The sizes of some parameters on one GPU, before they are sharded over its replicas."""

    are_experts: bool
    stored_bytes: int
    trained: int  # how many of them get gradients
    trained_bytes: int
    tensors: int
    frozen: int  # how many of them get no gradients, and are not quantized

    def replicas(self, request: Request) -> int:
        return request.layout.replicas_of(self.are_experts)

    def gradient_bytes(self, request: Request) -> int:
        return 4 * self.trained if request.has_master else self.trained_bytes


class Unit(NamedTuple):
    """The parameters that are gathered and reduced together: a block's, or all the others."""

    name: str
    module: nn.Module
    parameters: Mapping[Tensor, bool]  # each with whether it is an expert's
    weights: tuple[Weights, ...]


def units_of(model: nn.Module) -> list[Unit]:
    """Returns a unit for each block, and last the one with the rest of the model."""
    experts = expert_parameters(model)
    rest, units = set(model.parameters()), []
    for name, module in (*blocks_of(model), ("", model)):
        own: dict[Tensor, bool] = {p: p in experts for p in module.parameters() if p in rest}
        rest -= own.keys()
        sizes = (weights_of(each, kind) for kind, each in grouped(own, own.__getitem__).items())
        units.append(Unit(name, module, own, tuple(sizes)))
    return units


def weights_of(parameters: Sequence[Tensor], are_experts: bool) -> Weights:
    trained = [each for each in parameters if each.requires_grad]
    stored = sum(each.untyped_storage().nbytes() for each in parameters)
    counts = sum(each.numel() for each in trained), sum(each.nbytes for each in trained)
    frozen = (each for each in parameters if not (each.requires_grad or _is_packed(each)))
    return Weights(are_experts, stored, *counts, len(trained), sum(map(Tensor.numel, frozen)))


def _is_packed(parameter: Tensor) -> bool:
    return parameter.untyped_storage().nbytes() < parameter.nbytes


def collectives_of(name: str, weights: Weights, request: Request) -> Iterator[Collective]:
    """Yields what data parallelism sends for a unit in one step. The root's name is empty."""
    size, summed = weights.replicas(request), weights.gradient_bytes(request)
    if size == 1 or not request.train:
        return
    group, passes = "expert data" if weights.are_experts else "data", request.accumulate

    def row(kind: str, phase: str, sent: int, calls: int = 1) -> Collective:
        return collective(kind, name, phase, group, size, sent, calls)

    if request.layout.shards_weights:
        phases = ("forward", "backward") if name else ("forward",)
        yield from (row("all_gather", phase, weights.stored_bytes, passes) for phase in phases)
    if not summed:
        return
    if not request.layout.shards_optimizer:
        buckets = min(weights.tensors, math.ceil(summed / _BUCKET_BYTES))
        yield row("all_reduce", "backward", summed)._replace(calls=buckets)
        return
    yield row("reduce_scatter", "backward", summed, 1 if request.shard == "zero1" else passes)
    if request.optimizer and not request.layout.shards_weights:
        yield row("all_gather", "optimizer", weights.trained_bytes)


def model_state_bytes(weights: Weights, request: Request) -> float:
    """Returns the memory of the parameters, their gradients and their optimizer state."""
    size, summed = weights.replicas(request), weights.gradient_bytes(request)
    state = summed * (2 * (request.optimizer == "adamw") + request.has_master)
    if request.layout.shards_weights:
        stored = weights.stored_bytes - weights.trained_bytes * request.has_master
        widened = 2 * weights.frozen * request.is_mixed  # those shards stay in float32 too
        return (stored + widened + summed + state) / size
    if request.shard == "zero2":
        return weights.stored_bytes + (summed + state) / size
    if request.shard == "zero1":
        return weights.stored_bytes + summed + state / size
    return weights.stored_bytes + summed * (1 + _has_buckets(request)) + state


def _has_buckets(request: Request) -> bool:
    """Whether gradients are copied for DDP. Float32 sums of them are reduced where they lie."""
    is_ddp = not request.layout.shards_optimizer and request.layout.replicas > 1
    return is_ddp and request.train and not request.has_master


class Replicated:
    """One GPU alone, with DDP or with ZeRO-1. Every GPU has all the gradients."""

    def __init__(self, model: nn.Module, request: Request) -> None:
        self._model, self._request = model, request
        self.units = units_of(model)
        self._sums: dict[Tensor, Tensor] = {}
        self._replicas = {
            parameter: request.layout.replicas_of(is_expert)
            for unit in self.units
            for parameter, is_expert in unit.parameters.items()
        }
        self._trained = [
            each for each in model.parameters() if each.requires_grad and request.train
        ]
        self._owners: dict[Tensor, nn.Module] = {
            p: m for m in model.modules() for p in m.parameters(recurse=False)
        }

    def collectives(self) -> Iterator[Collective]:
        for unit in self.units:
            for weights in unit.weights:
                yield from collectives_of(unit.name, weights, self._request)

    def optimizer_shard(self, parameter: Tensor) -> Tensor:
        """Returns a new tensor like the part of a parameter that this GPU's optimizer updates."""
        rows, *rest = parameter.shape or (1,)
        shards = self._replicas[parameter] if self._request.layout.shards_optimizer else 1
        dtype = torch.float32 if self._request.has_master else parameter.dtype
        return parameter.new_empty(math.ceil(rows / shards), *rest, dtype=dtype)

    def has_gradient(self, parameter: Tensor) -> bool:
        return parameter.grad is not None or parameter in self._sums

    def allocate(self, hold: Hold) -> None:
        """Allocates what a step finds in place: buckets, and the sums of earlier gradients."""
        self._hold, request = hold, self._request
        if _has_buckets(request):
            self._buckets = _buffer(sum(each.nbytes for each in self._trained))
            hold(self._model, "gradients", self._buckets, True)
        for parameter in self._trained:
            if request.has_master:
                self._keep_sum(parameter, torch.empty_like(parameter, dtype=torch.float32))
                parameter.register_post_accumulate_grad_hook(self._add_to_sum)
            elif request.accumulate > 1 or request.shard == "zero1":
                # ZeRO-1 keeps its gradients in one permanent buffer.
                parameter.grad = torch.empty_like(parameter)

    def before_backward(self) -> None:
        pass

    def after_backward(self) -> None:
        # DDP copies each gradient into its bucket, and back.
        for parameter in self._trained if _has_buckets(self._request) else ():
            if parameter.grad is not None:
                parameter.grad.copy_(parameter.detach()).copy_(parameter.detach())

    def _keep_sum(self, parameter: Tensor, total: Tensor) -> None:
        self._sums[parameter] = total
        self._hold(self._owners[parameter], "gradients", total, False)

    def _add_to_sum(self, parameter: Any) -> None:
        self._sums[parameter].add_(parameter.grad)
        parameter.grad = None


class Sharded(Replicated):
    """ZeRO-2 or FSDP. A block's gradients are reduced and sharded once its backward has run.

    FSDP also gathers each block for forward, and again for backward. The other parameters stay
    gathered.
    """

    def __init__(self, model: nn.Module, request: Request) -> None:
        super().__init__(model, request)
        self._held: dict[str, Tensor] = {}
        self._order: list[Unit] = []  # the units in the order of the forward pass
        self._current: Unit | None = None
        self._is_backward = False
        *blocks, self._root = self.units
        for unit in blocks:
            unit.module.register_forward_pre_hook(partial(self._enter, unit))
            unit.module.register_forward_hook(partial(self._leave, unit))
        model.register_forward_pre_hook(self._enter_root)
        for parameter in model.parameters() if request.layout.shards_weights else ():
            size: float = self.optimizer_shard(parameter).nbytes
            if _is_packed(parameter) or not (parameter.requires_grad or request.is_mixed):
                size = parameter.untyped_storage().nbytes() / self._replicas[parameter]
            set_storage_bytes(parameter, size)

    def allocate(self, hold: Hold) -> None:
        self._hold = hold
        for parameter in self._trained if self._request.accumulate > 1 else ():
            self._keep_sum(parameter, self.optimizer_shard(parameter))

    def before_backward(self) -> None:
        self._is_backward = True
        self._prefetch()

    def after_backward(self) -> None:
        self._reduce_current()
        self._held.pop("root", None)
        self._reduce(self._root)
        self._held.clear()

    def _gather(self, key: str, unit: Unit, is_copied: bool = False) -> None:
        if self._request.layout.shards_weights:
            self._held[key] = buffer = _buffer(sum(n.stored_bytes for n in self._sharded(unit)))
            self._hold(unit.module, "parameters", buffer, True)
            if is_copied:
                buffer.copy_(buffer.detach())

    def _sharded(self, unit: Unit) -> list[Weights]:
        return [each for each in unit.weights if each.replicas(self._request) > 1]

    def _enter_root(self, model: nn.Module, inputs: Any) -> None:
        if "root" not in self._held:
            self._gather("buffer", self._root)
            self._gather("root", self._root, is_copied=True)

    def _enter(self, unit: Unit, block: nn.Module, inputs: Any) -> None:
        if self._is_backward:
            return  # a checkpoint is recomputing the block
        self._gather("buffer", unit)
        self._gather("block", unit, is_copied=True)
        if not self._order or unit is self._order[0]:
            self._order.clear()  # a pipeline has begun another micro-batch
            _at_gradient_of(inputs, self._reduce_current)
        self._order.append(unit)

    def _leave(self, unit: Unit, block: nn.Module, inputs: Any, output: Any) -> None:
        if not self._is_backward:
            self._held.pop("block", None)
            _at_gradient_of(output, partial(self._return_to, unit))

    def _return_to(self, unit: Unit) -> None:
        self._reduce_current()
        self._current = unit
        self._gather("block", unit, is_copied=True)
        self._prefetch()

    def _prefetch(self) -> None:
        self._held.pop("buffer", None)
        if self._order:
            self._gather("buffer", self._order.pop())

    def _reduce_current(self) -> None:
        if self._current:
            self._held.pop("block", None)
            self._reduce(self._current)
            self._current = None

    def _reduce(self, unit: Unit) -> None:
        if not any(each.trained for each in unit.weights):
            return
        size = sum(each.gradient_bytes(self._request) for each in self._sharded(unit))
        self._held.pop("sum", None)
        self._held["sum"] = whole = _buffer(size)
        self._hold(unit.module, "gradients", whole, True)
        whole.copy_(whole.detach())
        for parameter in unit.parameters:
            if parameter.grad is not None:
                parameter.grad = None
                if parameter not in self._sums:
                    self._keep_sum(parameter, self.optimizer_shard(parameter))


def parallel_for(model: nn.Module, request: Request) -> Replicated:
    return (Sharded if request.layout.shards_gradients else Replicated)(model, request)


def _buffer(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="meta")


def _at_gradient_of(value: Any, act: Callable[[], None]) -> None:
    for tensor in [each for each in tensors_in(value) if each.requires_grad][:1]:
        tensor.register_hook(lambda gradient: act())
