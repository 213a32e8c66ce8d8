"""What a plan needs of the extension for its tensors."""

from torch import Tensor

from flopsx.capture.native import native

unobserved = native.call_muted


def store_in(tensor: Tensor, size: float) -> None:
    """Makes a meta tensor take this many bytes. It keeps its shape for the ops that use it."""
    native.memory.resize_on_meta(tensor, int(size))
