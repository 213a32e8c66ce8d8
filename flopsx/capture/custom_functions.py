"""Sees where the backward of a custom autograd function begins and ends."""

from types import FunctionType

from torch.autograd.function import BackwardCFunction

from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe


class CustomFunctions(Probe):
    def start(self) -> None:
        for name in ("apply", "apply_boxed"):  # torch 2.11 has only the first
            if isinstance(method := vars(BackwardCFunction).get(name), FunctionType):
                native.hook_function_backward(method)

    def stop(self) -> None:
        native.unhook_function_backwards()
