"""Lets flopsx.planning resize meta tensors, and run ops that the profile does not count."""

from torch import Tensor

from flopsx.capture.native import native

call_unobserved = native.call_muted


def set_storage_bytes(tensor: Tensor, size: float) -> None:
    """Make a meta tensor take this many bytes. It keeps its shape for the ops that use it."""
    native.memory.resize_on_meta(tensor, int(size))
