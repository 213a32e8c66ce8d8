"""Lets a model on the meta device read the values that follow from its inputs and their sizes.

Small tensors such as token ids, positions and masks get a twin on the CPU. A router's choices
depend on the weights, so they are taken to be spread evenly over the experts.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from flopsx.capture.meta.tensors import call_unobserved
from flopsx.capture.modules.contents import tensors_in

_MOST_ELEMENTS = 2**25
_CHECKS = ("isnan", "isinf")  # these find nothing in a healthy job
_WITHOUT_VALUES = ("empty", "empty_like", "new_empty", "rand", "randn", "rand_like", "randn_like")
_FROM_SIZES = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")


def needs_values(error: Exception) -> bool:
    signs = ("meta tensor", "data-independent", "data-dependent", "no fake impl or meta kernel")
    return any(words in str(error).lower() for words in signs)


class KnownValues(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._twins: Any = WeakIdKeyDictionary()

    def know(self, tensor: Tensor, value: Tensor) -> None:
        self._twins[tensor] = value

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        try:
            result = function(*args, **kwargs)
        except (RuntimeError, NotImplementedError) as error:
            if not needs_values(error):
                raise
            return self._with_values(function, args, kwargs)
        outputs = [each for each in tensors_in(result) if each.is_meta]
        changed = args[:1] if name == "__setitem__" else outputs
        if changed and sum(map(Tensor.numel, changed)) <= _MOST_ELEMENTS:
            call_unobserved(lambda: self._follow(function, name, args, kwargs, changed))
        return result

    def _follow(
        self, function: Any, name: str, args: Any, kwargs: Any, outputs: Sequence[Tensor]
    ) -> None:
        first = outputs[0]
        if name in _FROM_SIZES and not first.is_floating_point():
            args = (torch.empty(args[0].shape, dtype=args[0].dtype), *args[1:])
        is_known = all(
            each in self._twins or not each.is_meta for each in tensors_in((args, kwargs))
        )
        if is_known and name not in _WITHOUT_VALUES:
            with contextlib.suppress(RuntimeError):  # an op may not exist on the CPU
                values = function(*self._on_cpu(args), **self._on_cpu(kwargs))
                self._twins.update(zip(outputs, tensors_in(values), strict=False))
        elif name in _CHECKS:
            self.know(first, torch.zeros((), dtype=torch.bool).expand(first.shape))
        elif name == "topk" and first.dim():
            turns = torch.arange(first.numel()).view(first.shape)
            self.know(outputs[1], turns % args[0].shape[-1])
        elif args and first is args[0]:  # it may have been changed in place
            self._twins.pop(first, None)

    def _with_values(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Runs a function that needs values. If only some are known, it raises again."""
        if any(each.is_meta and each not in self._twins for each in tensors_in((args, kwargs))):
            return function(args[0], *self._on_cpu(args[1:]), **kwargs)
        values = call_unobserved(lambda: function(*self._on_cpu(args), **self._on_cpu(kwargs)))
        is_copy = getattr(function, "__name__", "") in ("cpu", "to")
        return values if is_copy else call_unobserved(lambda: self._on_meta(values))

    def _on_cpu(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._twins.get(value, value)
        if isinstance(value, slice):
            return slice(*self._on_cpu((value.start, value.stop, value.step)))
        if type(value) in (list, tuple):
            return type(value)(map(self._on_cpu, value))
        if isinstance(value, dict):
            return {key: self._on_cpu(each) for key, each in value.items()}
        return "cpu" if isinstance(value, str | torch.device) and str(value) == "meta" else value

    def _on_meta(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.know(twin := value.to("meta"), value)
            return twin
        return tuple(map(self._on_meta, value)) if type(value) is tuple else value
