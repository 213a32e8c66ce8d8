"""Finds a model that is never called itself, but whose methods call its parts."""

from itertools import islice

from torch import nn

from flopsx.capture.probe.frames import calling_frames
from flopsx.capture.probe.heap import with_subclasses

_MOST_FRAMES = 40


def running_holder(module: nn.Module) -> nn.Module | None:
    """Return the outermost module that holds this one and is running one of its own methods.

    A LightningModule's `training_step` is such a method.
    """
    classes: dict[str, list[type]] = {}
    for kind in with_subclasses(nn.Module)[1:]:
        classes.setdefault(kind.__module__, []).append(kind)
    found = None
    for frame in islice(calling_frames(), _MOST_FRAMES):
        code, kinds = frame.f_code, classes.get(frame.f_globals.get("__name__", ""), ())
        # Reading a frame's locals keeps their values alive, so other frames are left alone.
        if code.co_argcount and any(code.co_name in vars(kind) for kind in kinds):
            holder = frame.f_locals.get(code.co_varnames[0])
            if isinstance(holder, nn.Module) and any(each is module for each in holder.modules()):
                found = holder
    return found
