"""Tells the ledger which blocks are parameters, buffers, gradients and optimizer state.

The ledger may be told late, even after the peak, and then corrects its record of the peak.
"""

import gc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from types import FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from flopsx.capture.modules.contents import buffers_of, parameters_of
from flopsx.capture.modules.sites import Site
from flopsx.capture.native import native
from flopsx.capture.probe.heap import instances_of
from flopsx.result.parts.memory import KINDS

_PARAMETERS, _BUFFERS, _GRADIENTS, _OPTIMIZER = map(
    list(KINDS).index, ("parameters", "buffers", "gradients", "optimizer")
)
_PLAIN = (nn.Parameter, Tensor)
_OPAQUE = (nn.Module, type, ModuleType, FunctionType, MethodType, GeneratorType, FrameType)
_SCANS_TO_SKIP = 16
_MOST_INPUT_PARTS = 2000  # bounds the time to search a call's arguments

_Held = list[tuple[int, Tensor]]


@dataclass(slots=True)
class Holder:
    """A parameter or a buffer. If it `is_gathered`, it is FSDP's temporary unsharded copy."""

    sites: set[Site]  # several, if it is tied
    is_gathered: bool = False


class ScanBackoff:
    """Runs a scan at each step, but skips steps while it finds nothing new and nothing is freed."""

    def __init__(self, follower: native.memory.Follower) -> None:
        self._follower = follower
        self._seen: tuple[int, int] | None = None
        self._skips_left = 0

    def run(self, read: Callable[[], None], size: int) -> None:
        """`size` is the number of items to scan. If it has changed, the scan is not skipped."""
        held, freed = self._follower.turnover()
        if self._skips_left and self._seen == (freed, size):
            self._skips_left -= 1
            return
        read()
        self._seen = (freed, size)
        self._skips_left = _SCANS_TO_SKIP if self._follower.turnover()[0] == held else 0


class Holdings:
    def __init__(self, follower: native.memory.Follower) -> None:
        self.holders: list[Holder] = []
        self._follower = follower
        self._holder_indices: dict[tuple[Site, str, bool], int] = {}
        self._by_parameter: dict[int, int] = {}  # by its id()
        self._without_module: dict[int, int] = {}  # the same, for those of no known module
        self._optimizers: WeakKeyDictionary[Optimizer, ScanBackoff] = WeakKeyDictionary()
        self._has_searched = False

    def read_all(self, sites: Iterable[Site]) -> None:
        self._by_parameter = {}
        self.read(sites)

    def read(self, sites: Iterable[Site], is_gathered: bool = False) -> None:
        parameters: _Held = []
        gradients: _Held = []  # the extension finds those of plain parameters itself
        buffers: _Held = []
        for site in sites:
            if (module := site.module()) is None:
                continue
            for name, parameter in parameters_of(module).items():
                if parameter is None:
                    continue
                number = self._number(site, name, is_gathered)
                self._by_parameter.setdefault(id(parameter), number)
                if type(parameter) in _PLAIN and not hasattr(parameter, "ds_tensor"):
                    parameters.append((number, parameter))
                elif not nn.parameter.is_lazy(parameter):
                    stored = (parameter, getattr(parameter, "ds_tensor", None))  # ZeRO-3's shard
                    parameters += _pieces(number, stored)
                    gradients += _pieces(number, parameter.grad if parameter.is_leaf else None)
            for name, buffer in buffers_of(module).items():
                buffers += _pieces(self._number(site, name, False), buffer)
        for kind, held in ((_PARAMETERS, parameters), (_GRADIENTS, gradients), (_BUFFERS, buffers)):
            for first, other in self._follower.hold(kind, held) if held else ():
                self.holders[first].sites |= self.holders[other].sites

    def hold(self, site: Site, kind: str, tensor: Tensor, is_gathered: bool) -> None:
        self._follower.hold(
            list(KINDS).index(kind), [(self._number(site, kind, is_gathered), tensor)]
        )

    def note_inputs(self, inputs: Any) -> None:
        """Count the tensors in containers and objects, such as a cache, however old they are."""
        parts, met = [inputs], set()
        tensors: list[Tensor] = []
        for part in parts:
            if id(part) in met:
                continue
            met.add(id(part))
            if issubclass(type(part), Tensor):
                tensors += (piece for _, piece in _pieces(0, part))
            else:
                parts += islice(_parts_of(part), _MOST_INPUT_PARTS - len(parts))
        self._follower.note_use(tensors, False)

    def note_step_of(self, optimizer: Optimizer) -> None:
        backoff = self._optimizers.setdefault(optimizer, ScanBackoff(self._follower))
        backoff.run(lambda: self.read_optimizer(optimizer), len(optimizer.state))

    def read_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.setdefault(optimizer, ScanBackoff(self._follower))
        state: _Held = []
        loose: _Held = []  # such as master weights
        gradients: _Held = []  # autograd did not hand over those that are sharded or set by hand
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            if (number := self._by_parameter.get(id(parameter))) is None:
                if (number := self._without_module.get(id(parameter))) is None:
                    number = self._without_module[id(parameter)] = self._add(Holder(set()))
                loose += _pieces(number, parameter)
            state += _pieces(number, optimizer.state.get(parameter))
            gradients += _pieces(number, parameter.grad if parameter.is_leaf else None)
        for kind, held in ((_PARAMETERS, loose), (_GRADIENTS, gradients), (_OPTIMIZER, state)):
            self._follower.hold(kind, held)

    def read_optimizers(self) -> None:
        for optimizer in list(self._optimizers):
            self.read_optimizer(optimizer)

    def search_for_optimizers(self) -> None:
        """Find optimizers that are compiled or have not stepped. This is slow, so it runs once."""
        if self._optimizers or self._has_searched:
            return
        self._has_searched = True
        for each in instances_of(Optimizer):
            if any(id(key) in self._by_parameter for key in list(vars(each).get("state", ()))):
                self.read_optimizer(each)

    def _number(self, site: Site, name: str, is_gathered: bool) -> int:
        key = (site, name, is_gathered)
        if (number := self._holder_indices.get(key)) is None:
            number = self._holder_indices[key] = self._add(Holder({site}, is_gathered))
        return number

    def _add(self, holder: Holder) -> int:
        self.holders.append(holder)
        return len(self.holders) - 1


def _parts_of(value: Any) -> Iterable[Any]:
    """Return what an object holds, without running any code of its own."""
    if issubclass(type(value), _OPAQUE):
        return ()
    return (each for each in gc.get_referents(value) if gc.is_tracked(each))


def _pieces(number: int, value: Any) -> _Held:
    """Return the tensors that hold the data: a DTensor's shard, or a quantized weight's parts."""
    if type(value) in _PLAIN:
        return [(number, value)]
    if isinstance(value, Tensor):
        if not hasattr(value, "__tensor_flatten__"):
            return [] if nn.parameter.is_lazy(value) else [(number, value)]
        value = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    elif isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return []
    return [piece for each in value for piece in _pieces(number, each)]
