"""The probe that gives a model on the meta device a GPU's autocast, dropout and optimizers."""

import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from flopsx.capture.meta.autocast import MetaAutocast
from flopsx.capture.modules.contents import children_of, parameters_of
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import only_callees_compiled
from flopsx.capture.probe.patches import Method, Patch, followed_by

_AUTOCAST = ("torch.amp.autocast_mode", "autocast")


class DeviceEmulation(Probe):
    """Active only while all of the model's weights are on the meta device, as in a plan."""

    def __init__(self, context: Context) -> None:
        patches = [
            Patch(*_AUTOCAST, "__init__", self._make_autocast),
            Patch(*_AUTOCAST, "__enter__", followed_by(self._enter_autocast)),
            Patch(*_AUTOCAST, "__exit__", followed_by(self._exit_autocast)),
            Patch("torch.utils.checkpoint", "", "_infer_device_type", self._checkpoint_device),
            Patch("torch.nn.functional", "", "dropout", _dropout),
            Patch("torch.optim.optimizer", "", "_get_foreach_kernels_supported_devices", _and_meta),
            Patch("torch._dynamo.eval_frame", "", "_callback_from_stance", self._uncompiled),
        ]
        super().__init__(context, patches)
        self._open = threading.local()  # `blocks` counts the autocast blocks, which share a `mode`

    def start(self) -> None:
        if self._is_planning() and all(each.is_meta for each in self._weights()):
            super().start()

    def stop(self) -> None:
        super().stop()
        if vars(self._open).pop("blocks", 0):
            self._open.mode.__exit__(None, None, None)

    def _weights(self) -> Iterator[Tensor]:
        """Walks without recursion, and runs none of the model's own code."""
        model = self.context.model.module() if self.context.model else None
        pending, seen = [] if model is None else [model], set()
        while pending:
            if id(module := pending.pop()) not in seen:
                seen.add(id(module))
                yield from (each for each in parameters_of(module).values() if each is not None)
                pending += (each for each in children_of(module).values() if each is not None)

    def _is_planning(self) -> bool:
        """A real job may build its model on the meta device, and give it weights later."""
        first = next(self._weights(), None)
        return first is not None and first.is_meta

    def _make_autocast(self, make: Method, autocast: Any, /, *args: Any, **kwargs: Any) -> None:
        """Without a GPU, torch would turn off a GPU's autocast."""
        given = (
            dict(zip(("device_type", "dtype", "enabled", "cache_enabled"), args, strict=False))
            | kwargs
        )
        lacks_gpu = given.get("device_type") == "cuda" and not torch.cuda.is_available()
        if lacks_gpu and self._is_planning():
            make(autocast, **given | {"enabled": False})
            autocast._enabled = given.get("enabled", True)
        else:
            make(autocast, *args, **kwargs)

    def _enter_autocast(self, autocast: Any) -> None:
        if blocks := getattr(self._open, "blocks", 0):
            self._open.blocks = blocks + 1
        elif autocast._enabled and self._is_planning():
            self._open.mode, self._open.blocks = MetaAutocast(), 1
            self._open.mode.__enter__()

    def _exit_autocast(self, *_: Any) -> None:
        if blocks := getattr(self._open, "blocks", 0):
            self._open.blocks = blocks - 1
            if blocks == 1:
                vars(self._open).pop("mode").__exit__(None, None, None)

    @only_callees_compiled
    def _checkpoint_device(self, infer: Method, /, *args: Any) -> Any:
        """A checkpoint restores the autocast settings of its inputs' device for recomputation."""
        device = infer(*args)
        return "cuda" if device == "meta" and torch.is_autocast_enabled("cuda") else device

    @only_callees_compiled
    def _uncompiled(self, choose: Method, /, callback: Any) -> Any:
        """Inductor generates no work for meta tensors, so compiled code runs eagerly."""
        return None if self._is_planning() else choose(callback)


@only_callees_compiled
def _dropout(
    dropout: Method, /, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    """A GPU keeps a mask of one byte for each element, where other devices keep a number."""
    if type(input) is Tensor and input.is_meta and training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return dropout(input, p, training, inplace)


def _and_meta(devices: Method) -> list[str]:
    return [*devices(), "meta"]
