"""Emulates how torch.compile fuses a block's pointwise ops, norms and copies into few kernels.

The result of such an op takes no memory, and stands for the buffers that it was computed from. A
kernel writes it only once an op that cannot be fused reads it, or a block returns it. So the
backward pass recomputes it from those buffers, as it does after Inductor's partitioning.
"""

import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import TorchDispatchMode

from flopsx.capture.meta.tensors import set_storage_bytes
from flopsx.capture.modules.contents import tensors_in
from flopsx.facade import Profile
from flopsx.planning.editing import with_ops
from flopsx.planning.strategies.blocks import blocks_of
from flopsx.planning.strategies.traffic import Traffic
from flopsx.result.grouping import grouped
from flopsx.result.op import Op

_FUSED_NAMES = """
    _to_copy clone cat constant_pad_nd slice_backward select_backward sum mean amax var_mean
    _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data native_dropout
    native_dropout_backward native_layer_norm native_layer_norm_backward _fused_rms_norm
    _fused_rms_norm_backward native_group_norm native_group_norm_backward native_batch_norm
    native_batch_norm_backward gelu gelu_backward silu_backward threshold_backward
"""
_FUSED = frozenset(_FUSED_NAMES.split())
_FAMILIES = ("pointwise", "reduction", "copy", "fill", "softmax", "normalization")
_REDUCED = 8  # a result that is this many times smaller than an input comes from a reduction


class _Pending(NamedTuple):
    size: int
    sources: Mapping[UntypedStorage, int]  # with the bytes that are read of each


class Fusion(TorchDispatchMode):
    def __init__(self, model: nn.Module, traffic: Traffic) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._traffic = traffic
        self._pending: weakref.WeakKeyDictionary[UntypedStorage, _Pending]
        self._pending = weakref.WeakKeyDictionary()
        # These count the kernels and their bytes, by whether they ran in the backward pass.
        self._kernels: Counter[bool] = Counter()
        self._bytes: Counter[bool] = Counter()
        for module in (model, *(block for _, block in blocks_of(model))):
            module.register_forward_hook(self._leave_block)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.register_hook(self._write)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func.is_view or func is torch.ops.aten._unsafe_view.default:
            return func(*args, **(kwargs or {}))
        inputs = [each for each in tensors_in((args, kwargs)) if each.is_meta]
        is_fusible = torch.Tag.pointwise in func.tags or func.overloadpacket.__name__ in _FUSED
        if func._schema.is_mutable or not (is_fusible and inputs):
            for each in inputs:
                self._write(each)
            if func._schema.is_mutable and "mm" not in func.name() and inputs:
                self._count(sum(map(_read_bytes, inputs)) + _read_bytes(inputs[0]) * (not kwargs))
            return func(*args, **(kwargs or {}))
        result, sources = func(*args, **(kwargs or {})), dict(self._sources(inputs))
        for output in tensors_in(result):
            if output.numel() * _REDUCED < max(map(Tensor.numel, inputs)):
                self._bytes[self._traffic.is_backward] += output.nbytes  # a neighbour reads for it
            elif (storage := output.untyped_storage()) not in sources:
                self._pending[storage] = _Pending(storage.nbytes(), sources)
                set_storage_bytes(output, 0)
        return result

    def fused(self, profile: Profile) -> Profile:
        """Joins each module's fusible ops into one, with its share of the kernels and the bytes."""
        ops = grouped(profile.ops, lambda op: op.family in _FAMILIES and op.phase != "optimizer")
        joined = list(ops.get(False, ()))
        for is_backward, rows in grouped(
            ops.get(True, ()), lambda op: op.phase != "forward"
        ).items():
            joined += _shared(
                rows, self._kernels.pop(is_backward, 0), self._bytes.pop(is_backward, 0)
            )
        return with_ops(profile, joined)

    def _sources(self, inputs: Sequence[Tensor]) -> Iterator[tuple[UntypedStorage, int]]:
        for each in inputs:
            pending = self._pending.get(storage := each.untyped_storage())
            yield from pending.sources.items() if pending else [(storage, _read_bytes(each))]

    def _write(self, tensor: Tensor) -> None:
        if pending := self._pending.pop(tensor.untyped_storage(), None):
            set_storage_bytes(tensor, pending.size)
            self._count(pending.size + sum(pending.sources.values()))

    def _count(self, moved: int) -> None:
        self._kernels[self._traffic.is_backward] += 1
        self._bytes[self._traffic.is_backward] += moved

    def _leave_block(self, block: nn.Module, inputs: Any, output: Any) -> None:
        for tensor in tensors_in(output):
            self._write(tensor)
            if tensor.requires_grad:
                tensor.register_hook(self._write)


def _read_bytes(tensor: Tensor) -> int:
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return torch.Size(sizes).numel() * tensor.itemsize


def _shared(ops: Sequence[Op], kernels: int, moved: int) -> Iterator[Op]:
    eager, so_far, given = sum(op.bytes or 0 for op in ops) or 1, 0, 0
    for rows in grouped(ops, lambda op: (op.module, op.phase)).values():
        own = sum(op.bytes or 0 for op in rows)
        so_far += own
        calls = kernels * so_far // eager - given
        given += calls
        yield max(rows, key=lambda op: op.bytes or 0)._replace(
            name="fused ops",
            family="fused",
            calls=calls,
            flops=sum(op.flops or 0 for op in rows),
            bytes=moved * own // eager,
        )
