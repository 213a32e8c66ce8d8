"""Finds the accelerator that a program uses, without ever initializing one."""

from typing import Any

import torch

from flopsx.capture.native import native
from flopsx.capture.probe.dynamo import never_compiled


def accelerator_type() -> str | None:
    """Return the accelerator's device type, or None until the program has initialized it."""
    accelerator = torch.accelerator.current_accelerator()
    backend: Any = getattr(torch, accelerator.type, None) if accelerator else None
    in_use = hasattr(backend, "is_initialized") and backend.is_initialized()
    return accelerator.type if accelerator and in_use else None


@never_compiled
def expect_accelerator(recording: native.Recording) -> None:
    """Make the recording time kernels that bypass the dispatcher, if an accelerator is in use."""
    if device_type := accelerator_type():
        recording.expect_device(device_type)
