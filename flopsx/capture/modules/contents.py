"""A module's own children, parameters and buffers, from torch's private dictionaries.

The public iterators are several times slower, and skip a member that is registered twice.
"""

from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    members = module._modules
    return members if type(members) is dict else _as_dict(members)


def parameters_of(module: nn.Module) -> dict[str, nn.Parameter | None]:
    members = module._parameters
    return members if type(members) is dict else _as_dict(members)


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    return _as_dict(module._buffers)


def address_of(tensor: Tensor) -> int:
    """Return the address of the tensor's TensorImpl, by which the extension identifies it."""
    return tensor._cdata


def is_replica(module: nn.Module) -> bool:
    """Whether `nn.DataParallel` made the module, as another's copy for one call on one device."""
    return vars(module).get("_is_replica") is True


def replica_group_of(module: nn.Module) -> int:
    """Return a number that a module shares with its replicas, which are shallow copies."""
    return id(vars(module).get("_forward_hooks", module))


def set_buffer(module: nn.Module, name: str, buffer: Tensor | None) -> None:
    module._buffers[name] = buffer


def _as_dict(members: Any) -> dict[str, Any]:
    """A scripted module has wrapper objects in place of these dictionaries."""
    return members if isinstance(members, dict) else dict(members.items())


# The names of the dictionaries, as they appear in Dynamo's paths to modules.
CHILDREN_FIELD, PARAMETERS_FIELD = "_modules", "_parameters"


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]
