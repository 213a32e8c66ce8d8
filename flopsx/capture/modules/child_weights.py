"""Tells the extension which module owns each weight, as a parent may use it without a call."""

from torch import nn

from flopsx.capture.modules.contents import address_of, parameters_of
from flopsx.capture.modules.sites import Site
from flopsx.capture.probe.base import Probe

# How far above its owner a weight is still recognized, which keeps the work linear in the modules.
_LEVELS = 4
# The backward pass of a graph that was not observed looks for weights from outside any module.
_OUTSIDE = 0
_LISTS = (nn.ParameterList, nn.ParameterDict)


class ChildWeights(Probe):
    def on_site(self, site: Site, module: nn.Module) -> None:
        if isinstance(module, _LISTS):
            return  # its weights belong to the module that holds the list
        for each in parameters_of(module).values():
            if type(each) is nn.Parameter and each.ndim > 1:
                above = [*_above(site), _OUTSIDE]
                self.context.recording.own_weight(address_of(each), each.numel(), site.id, above)


def _above(site: Site) -> list[int]:
    found: list[int] = []
    while site.holder and len(found) < _LEVELS:
        site = site.holder[0]
        found.append(site.id)
    return found
