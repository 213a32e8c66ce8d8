"""Counts the parameters that a module holds itself, whether plain, sharded or quantized."""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from flopsx.capture.modules.classes import for_each_class
from flopsx.capture.modules.contents import buffers_of, parameters_of
from flopsx.capture.modules.scripted import packed_tensors

_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


class Size(NamedTuple):
    params: int = 0
    trainable: int = 0
    bytes: int = 0
    inactive: float = 0  # in experts, the part that a token is not routed to on average
    local: int = 0  # the part of `params` that this rank stores


class Weight:
    """Represents one parameter, however many modules hold it.

    It has no reference to the tensor, not even a weak one, which `swap_tensors` would refuse.
    """

    __slots__ = ("digest", "holder", "shape", "size")

    def __init__(self, size: Size, shape: Sequence[int] = ()) -> None:
        self.size, self.shape = size, shape
        self.digest: int | None = None  # of its values, on a rank of a job
        self.holder: tuple[weakref.ref[nn.Module], str] | None = None  # if it is a true parameter

    def is_still(self, parameter: nn.Parameter) -> bool:
        """Whether a parameter with the same id() is this one, and not a successor in its memory.

        A parametrization takes the parameter out of its module for a while.
        """
        if self.holder is None or (module := self.holder[0]()) is None:
            return False
        return parameters_of(module).get(self.holder[1], parameter) is parameter


def read_weights(
    module: nn.Module, seen: dict[int, Weight], earlier: Mapping[str, Weight]
) -> dict[str, Weight]:
    """Return the weights by attribute. `earlier` is the result of the module's last reading.

    `seen` has all weights by the id() of their parameters, to find those that several modules hold.
    """
    weights = {}
    for name, parameter in parameters_of(module).items():
        if parameter is None:
            continue
        weight = seen.get(id(parameter))
        if weight and (weight is earlier.get(name) or weight.is_still(parameter)):
            weight.size, weight.shape = size_of(parameter), shape_of(parameter)
        else:
            weight = seen[id(parameter)] = Weight(size_of(parameter), shape_of(parameter))
            weight.holder = weakref.ref(module), name
        weights[name] = weight
    if read_packed := _reader_of_packed(type(module)):
        weights |= read_packed(module)
    if "qweight" in weights or "qweight" in buffers_of(module):
        weights |= _read_integer_packed(module)
    return weights


def logical_count(tensor: torch.Tensor) -> int:
    """ZeRO-3 empties a parameter between uses, and keeps its whole size in `ds_numel`."""
    count: int | None = getattr(tensor, "ds_numel", None)
    return tensor.numel() if count is None else count


def shape_of(tensor: torch.Tensor) -> Sequence[int]:
    """Return the logical shape, or none if the tensor is lazy or nested."""
    try:
        return getattr(tensor, "ds_shape", None) or tensor.shape
    except RuntimeError:
        return ()


def size_of(tensor: torch.Tensor) -> Size:
    shard = getattr(tensor, "ds_tensor", None)  # ZeRO-3's
    if shard is None and type(tensor) is nn.Parameter and _is_plain(tensor):
        return _plain_size(tensor.numel(), tensor.itemsize, tensor.requires_grad)
    if shard is not None:
        # A shard that is offloaded to disk is empty too, and has its own `ds_numel`.
        return _sharded(tensor, logical_count(shard), logical_count(tensor) * tensor.element_size())
    if (shard := getattr(tensor, "_local_tensor", None)) is not None:  # a DTensor
        count, local = tensor.numel(), shard.numel()
        whole = _stored_bytes(shard) * count // local if local else count * tensor.element_size()
        return _sharded(tensor, local, whole)
    if nn.parameter.is_lazy(tensor):
        return Size()
    # bitsandbytes keeps 4-bit weights two to a byte, and their shape beside them.
    packed_shape = getattr(getattr(tensor, "quant_state", None), "shape", None)
    count = tensor.numel() if packed_shape is None else math.prod(packed_shape)
    return Size(count, count if tensor.requires_grad else 0, _stored_bytes(tensor), local=count)


@functools.lru_cache(maxsize=256)  # layers repeat
def _plain_size(count: int, itemsize: int, is_trainable: bool) -> Size:
    return Size(count, count * is_trainable, count * itemsize, 0, count)


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized


def _sharded(tensor: torch.Tensor, local: int, whole_bytes: int) -> Size:
    count = logical_count(tensor)
    return Size(count, count if tensor.requires_grad else 0, whole_bytes, local=local)


def _stored_bytes(tensor: Any) -> int:
    """A subclass, such as torchao's quantized weights, stores its data in inner tensors."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return sum(_stored_bytes(each) for each in inner if isinstance(each, torch.Tensor))
    if parts := _SPARSE_PARTS.get(tensor.layout):
        detached = tensor.detach()
        return sum(_stored_bytes(getattr(detached, part)()) for part in parts)
    if tensor.is_mkldnn:  # its blocks may be padded
        return int(torch.ops.mkldnn._nbytes(tensor))
    count: int = tensor.numel()
    if per_byte := _PER_BYTE.get(tensor.dtype):
        return -(-count // per_byte)
    return count * int(tensor.element_size())


def _read_integer_packed(module: nn.Module) -> dict[str, Weight]:
    """GPTQ and AWQ layers pack several weights into each int32 of a buffer named qweight."""
    for inputs, outputs in (("in_features", "out_features"), ("infeatures", "outfeatures")):
        if hasattr(module, inputs) and hasattr(module, outputs):
            count = getattr(module, inputs) * getattr(module, outputs)
            weights = {"qweight": Weight(Size(count, 0, _stored_bytes(module.qweight), 0, count))}
            if (bias := buffers_of(module).get("bias")) is not None:
                weights["bias"] = Weight(size_of(bias))
            return weights
    return {}


def _read_mkldnn(module: nn.Module) -> dict[str, Weight]:
    """The layers of torch.utils.mkldnn turn their parameters into buffers."""
    return {
        name: Weight(size_of(buffer))
        for name, buffer in buffers_of(module).items()
        if name in ("weight", "bias") and buffer is not None and buffer.is_mkldnn
    }


@for_each_class
def _reader_of_packed(kind: type) -> Callable[[nn.Module], dict[str, Weight]] | None:
    if any(base.__module__.startswith("torch.ao.nn.") for base in kind.__mro__):
        return lambda module: _unpacked(_torch_quantized_tensors(module))
    if issubclass(kind, torch.jit.ScriptModule):
        return lambda module: _unpacked(packed_tensors(module)) | _read_mkldnn(module)
    return None


def _torch_quantized_tensors(module: Any) -> Iterable[Any]:
    """torch.ao's layers hold their weights in opaque objects, which have to be unpacked."""
    tensors: Iterable[Any] = ()
    if hasattr(module, "get_weight") and hasattr(module, "get_bias"):  # recurrent layers and cells
        tensors = (*module.get_weight().values(), *module.get_bias().values())
    elif not isinstance(getattr(module, "_packed_params", None), nn.Module):
        if hasattr(module, "_weight_bias"):  # convolutions, and a linear layer's packed parameters
            tensors = module._weight_bias()
        elif hasattr(module, "_weight"):  # an embedding's packed parameters
            tensors = (module._weight(),)
    return tensors


def _unpacked(tensors: Iterable[Any]) -> dict[str, Weight]:
    weights = {}
    for index, tensor in enumerate(tensors):
        if isinstance(tensor, torch.Tensor):
            count = tensor.numel()
            # A matrix that is packed as float16 comes out as float32.
            halved = tensor.dim() > 1 and not tensor.is_quantized
            stored = 2 * count if halved else _stored_bytes(tensor)
            weights[f"packed{index}"] = Weight(Size(count, 0, stored, 0, count))
    return weights
