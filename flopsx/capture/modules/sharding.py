"""Sees through FSDP, which renames classes and swaps or flattens parameters."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from flopsx.capture.modules.parameters import Size, Weight, size_of

FLAT_PARAMETER = "_flat_param"
# The name of every class that FSDP or replicate() makes starts with one of these.
PREFIXES = ("FSDP", "FullyShardedDataParallel", "Replicate", "DDP")

_Held = tuple[nn.Module, str, Weight]


def original_class(module: nn.Module) -> type:
    """`fully_shard()` and `replicate()` turn a Block into an FSDPBlock, a DDPBlock and so on."""
    bases = type(module).__bases__
    if len(bases) == 2 and bases[0].__module__.startswith("torch.distributed."):
        name = type(module).__name__
        if name.removesuffix(bases[1].__name__) in PREFIXES:
            return bases[1]
    return type(module)


def is_sharded(module: nn.Module | None) -> bool:
    """Whether the module is an FSDP1 wrapper, or has been given to `fully_shard()`."""
    if not type(module).__name__.startswith(PREFIXES):
        return False
    names = {base.__name__ for base in type(module).__mro__}
    return not names.isdisjoint(("FSDPModule", "FullyShardedDataParallel"))


def managed_weights(module: Any) -> Iterator[_Held]:
    """Yield the parameters that this module shards, each with its original module and attribute.

    Their sizes are the same whether or not they are gathered at the moment.
    """
    if hasattr(type(module), "_get_fsdp_state"):
        yield from _per_parameter(module._get_fsdp_state())
    elif module._handle is not None:
        yield from _flattened(module._handle)


def _per_parameter(state: Any) -> Iterator[_Held]:
    groups = getattr(state, "_fsdp_param_groups", None)  # a single one before torch 2.12
    for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
        for parameter in group.fsdp_params:
            sharded, info = parameter.sharded_param, parameter._module_info
            weight = Weight(size_of(sharded), sharded.shape)
            yield info.module, info.param_name, weight
            for module, name in zip(info.shared_modules, info.shared_param_names, strict=True):
                yield module, name, weight


def _flattened(handle: Any) -> Iterator[_Held]:
    flat = handle.flat_param
    weights = {}
    for index, info in enumerate(flat._param_infos):
        # A parameter that tensor parallelism had split already keeps its whole shape here.
        whole = getattr(flat._param_extensions[index], "shape", None)
        count = flat._numels[index] if whole is None else whole.numel()
        trainable = (flat._params[index] if flat._params else flat).requires_grad
        size = Size(
            params=count,
            trainable=count if trainable else 0,
            bytes=count * handle._orig_param_dtype.itemsize,
            local=flat._shard_param_infos[index].numel_in_shard or 0,
        )
        weights[info.module, info.param_name] = Weight(size, flat._shapes[index])
        yield info.module, info.param_name, weights[info.module, info.param_name]
    for tied in flat._shared_param_infos:
        yield tied.module, tied.param_name, weights[tied.prim_module, tied.prim_param_name]
