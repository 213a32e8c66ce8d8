"""Helps the extension to put clipping, unscaling and weight averages into the optimizer phase."""

import torch
from torch import nn

from flopsx.capture.modules.contents import parameters_of
from flopsx.capture.modules.sites import Site
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.patches import Patch, scoped

GRAD_SCALER = ("torch.amp.grad_scaler", "GradScaler")


class Updates(Probe):
    """csrc/torch/scopes/updates.cpp has the rule, which goes by the shapes of the parameters."""

    def __init__(self, context: Context) -> None:
        # Much of GradScaler's work is on scalars, which the rule would miss.
        around = scoped(lambda *_, **__: native.enter_update())
        methods = ("unscale_", "step", "update")
        super().__init__(context, [Patch(*GRAD_SCALER, method, around) for method in methods])
        self._shapes: set[torch.Size] = set()

    def on_site(self, site: Site, module: nn.Module) -> None:
        for parameter in parameters_of(module).values():
            if parameter is None or not parameter.requires_grad:
                continue
            if type(parameter) is nn.Parameter:
                shape = parameter.shape
            elif nn.parameter.is_lazy(parameter):
                continue
            else:  # the taps see a DTensor's shard
                with torch.no_grad():
                    shape = getattr(parameter, "to_local", parameter.detach)().shape
            if shape not in self._shapes and shape.numel() > 1:
                self._shapes.add(shape)
                native.add_parameter_shape(self.context.recording, shape)
