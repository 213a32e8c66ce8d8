"""Tells the extension whose each weight is, for modules that use a child's without calling it."""

from typing import TYPE_CHECKING

from torch import nn

from flopsx.capture.modules.contents import address_of, parameters_of
from flopsx.capture.modules.sites import Site

if TYPE_CHECKING:
    from flopsx.capture._native import Recording

# How far above its owner a weight is still recognized, which keeps the work linear in the modules.
_LEVELS = 4
_LISTS = (nn.ParameterList, nn.ParameterDict)


def declare_weights(recording: "Recording", site: Site, module: nn.Module) -> None:
    for parameter in parameters_of(module).values():
        # A list of parameters is a mere holder: its weights are those of the module that it is in.
        if (
            type(parameter) is nn.Parameter
            and parameter.ndim > 1
            and not isinstance(module, _LISTS)
        ):
            recording.own_weight(address_of(parameter), parameter.numel(), site.id, _above(site))


def _above(site: Site) -> list[int]:
    found: list[int] = []
    while site.holder and len(found) < _LEVELS:
        site = site.holder[0]
        found.append(site.id)
    return found
