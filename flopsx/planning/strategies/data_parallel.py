"""Emulates one GPU of a data-parallel job: its shards, its buffers and its collectives.

The model's own tensors stay whole. FSDP's buffers are allocated and freed when `fully_shard` would.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flopsx.capture.modules.contents import tensors_in
from flopsx.facade import Profile
from flopsx.planning.request import Request
from flopsx.result.node import Node
from flopsx.result.ranks import Collective

_BUCKET_BYTES = 25 * 2**20


class SingleDevice:
    def __init__(self, model: nn.Module, request: Request) -> None:
        self._model, self._gpus = model, request.gpus

    def stored(self, parameter: Tensor) -> Tensor:
        return parameter

    def before_forward(self) -> None:
        pass

    def before_backward(self) -> None:
        pass

    def after_backward(self) -> None:
        pass

    def finish(self, profile: Profile) -> Profile:
        return profile


class Replicated(SingleDevice):
    """Emulates DDP, which copies the gradients into lasting buckets and all-reduces those."""

    def after_backward(self) -> None:
        # DDP copies each gradient into its bucket, and back.
        for parameter in self._model.parameters():
            if parameter.grad is not None:
                parameter.grad.copy_(parameter.detach()).copy_(parameter.detach())

    def finish(self, profile: Profile) -> Profile:
        sizes = [each.nbytes for each in self._model.parameters() if each.requires_grad]
        size = sum(sizes)
        calls = min(len(sizes), math.ceil(size / _BUCKET_BYTES))
        row = Collective("all_reduce", None, "backward", self._gpus, calls, size, None, None)
        profile = _holding(profile, "gradients", lambda node: size * (node is profile.total))
        return replace(profile, collectives=(row,))


@dataclass(frozen=True)
class _Unit:
    """The parameters that FSDP gathers together. The two tensors only give the buffers' sizes."""

    parameters: list[nn.Parameter]
    gathered: Tensor
    gradients: Tensor


class Sharded(SingleDevice):
    """Emulates FSDP. Each block is a unit that is gathered for forward, and again for backward.

    The other parameters stay gathered. In mixed precision, shards and reductions are in float32.
    """

    def __init__(self, model: nn.Module, request: Request) -> None:
        super().__init__(model, request)
        self._is_mixed = request.is_mixed
        self._shards: dict[Tensor, Tensor] = {p: self._shard_of(p) for p in model.parameters()}
        self._held: dict[str, Tensor] = {}
        self._sent: dict[tuple[str, str], list[int]] = {}
        self._order: list[_Unit] = []  # the units in the order of the forward pass
        self._current: _Unit | None = None
        self._is_backward = False
        rest = dict.fromkeys(model.parameters())
        for block in _blocks(model):
            unit = _unit([each for each in block.parameters() if rest.pop(each, False) is None])
            block.register_forward_pre_hook(partial(self._enter, unit))
            block.register_forward_hook(partial(self._leave, unit))
        self._root = _unit(list(rest))

    def stored(self, parameter: Tensor) -> Tensor:
        return self._shards[parameter]

    def before_forward(self) -> None:
        self._gather(self._root, "forward")
        self._held["root"] = self._held["buffer"].clone()

    def before_backward(self) -> None:
        self._is_backward = True
        self._prefetch()

    def after_backward(self) -> None:
        self._reduce_current()
        self._held.pop("root")
        self._reduce(self._root)
        self._held.clear()

    def finish(self, profile: Profile) -> Profile:
        def change(node: Node) -> int:
            stored = node.param_bytes or 0
            whole = 4 * (node.params or 0) if self._is_mixed else stored
            return math.ceil(whole / self._gpus) - stored

        rows = (
            Collective(name, None, phase, self._gpus, len(sizes), sum(sizes), None, None)
            for (name, phase), sizes in self._sent.items()
        )
        profile = _holding(profile, "parameters", change, self._gpus)
        return replace(profile, collectives=tuple(rows))

    def _shard_of(self, parameter: Tensor) -> Tensor:
        rows, *rest = parameter.shape or (1,)
        dtype = torch.float32 if self._is_mixed else parameter.dtype
        return parameter.new_empty(math.ceil(rows / self._gpus), *rest, dtype=dtype)

    def _gather(self, unit: _Unit, phase: str) -> None:
        self._held["buffer"] = torch.empty_like(unit.gathered)
        self._sent.setdefault(("all_gather", phase), []).append(unit.gathered.nbytes)

    def _enter(self, unit: _Unit, block: nn.Module, inputs: Any) -> None:
        if self._is_backward:
            return  # a checkpoint is recomputing the block
        self._gather(unit, "forward")
        self._held["block"] = self._held["buffer"].clone()
        if not self._order:
            _at_gradient_of(inputs, self._reduce_current)
        self._order.append(unit)

    def _leave(self, unit: _Unit, block: nn.Module, inputs: Any, output: Any) -> None:
        if not self._is_backward:
            del self._held["block"]
            _at_gradient_of(output, partial(self._return_to, unit))

    def _return_to(self, unit: _Unit) -> None:
        self._reduce_current()
        self._current = unit
        self._held["block"] = unit.gathered.clone()
        self._prefetch()

    def _prefetch(self) -> None:
        self._held.pop("buffer", None)
        if self._order:
            self._gather(self._order.pop(), "backward")

    def _reduce_current(self) -> None:
        if self._current:
            del self._held["block"]
            self._reduce(self._current)
            self._current = None

    def _reduce(self, unit: _Unit) -> None:
        if not unit.gradients.numel():
            return
        self._held.pop("sum", None)
        dtype = torch.float32 if self._is_mixed else unit.gradients.dtype
        self._held["sum"] = whole = unit.gradients.to(dtype, copy=True)
        self._sent.setdefault(("reduce_scatter", "backward"), []).append(whole.nbytes)
        for parameter in unit.parameters:
            if parameter.grad is not None:
                # A gradient must have its parameter's shape, but need not have that much storage.
                parameter.grad = None
                shard = parameter.new_empty(self._shards[parameter].nbytes // parameter.itemsize)
                parameter.grad = shard.as_strided(parameter.shape, [0] * parameter.dim())


def parallel_for(model: nn.Module, request: Request) -> SingleDevice:
    kind = SingleDevice if request.gpus == 1 else Sharded if request.is_sharded else Replicated
    return kind(model, request)


def _unit(parameters: list[nn.Parameter]) -> _Unit:
    trained = [each for each in parameters if each.requires_grad]
    dtype = trained[0].dtype if trained else torch.float32
    gathered = torch.empty(sum(p.nbytes for p in parameters), dtype=torch.uint8, device="meta")
    gradients = torch.empty(sum(p.numel() for p in trained), dtype=dtype, device="meta")
    return _Unit(parameters, gathered, gradients)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the outermost numbered modules that have children and can be called."""
    for name, child in module.named_children():
        if name.isdigit() and any(child.children()) and not isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from _blocks(child)


def _at_gradient_of(value: Any, act: Callable[[], None]) -> None:
    for tensor in [each for each in tensors_in(value) if each.requires_grad][:1]:
        tensor.register_hook(lambda gradient: act())


def _holding(profile: Profile, kind: str, more: Callable[[Node], int], shards: int = 1) -> Profile:
    """Returns the profile with `more` bytes held all through the step, and thus at its peak."""

    def changed(node: Node) -> Node:
        held = node.memory
        return replace(
            node,
            children=tuple(map(changed, node.children)),
            local_params=math.ceil((node.params or 0) / shards),
            memory=held and replace(held, at_peak_bytes=max(0, held.at_peak_bytes + more(node))),
        )

    if (memory := profile.memory) is None:
        return profile
    added = more(profile.total)
    by_kind = memory.by_kind | {kind: memory.by_kind[kind] + added}
    memory = replace(memory, peak_bytes=memory.peak_bytes + added, by_kind=by_kind)
    return replace(profile, total=changed(profile.total), memory=memory)
