"""Finds the accelerator that a program uses, without ever initializing one."""

from typing import TYPE_CHECKING, Any

import torch

from flopsx.capture.compile.uncompiled import never_compiled

if TYPE_CHECKING:
    from flopsx.capture._native import Recording


def accelerator_type() -> str | None:
    """None until the program itself has set the accelerator up."""
    accelerator = torch.accelerator.current_accelerator()
    backend: Any = getattr(torch, accelerator.type, None) if accelerator else None
    in_use = hasattr(backend, "is_initialized") and backend.is_initialized()
    return accelerator.type if accelerator and in_use else None


@never_compiled
def expect_accelerator(recording: "Recording") -> None:
    """Has the recording time unseen kernels on the accelerator, if the program has set one up."""
    if device_type := accelerator_type():
        recording.expect_device(device_type)
