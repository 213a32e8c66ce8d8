"""Makes routes, which map a graph's calls to scopes for one caller and one set of modules."""

import weakref
from collections.abc import Mapping

import torch
from torch import nn

from flopsx.capture.compile.graph.analysis import GraphAnalysis
from flopsx.capture.compile.graph.listing import Owner, Stack
from flopsx.capture.modules.contents import address_of, parameters_of
from flopsx.capture.modules.sites import Sites
from flopsx.capture.native import native
from flopsx.result.cost import PHASES


class Binding:
    """The site of each module that a forward graph ran for, by Dynamo's path of the module."""

    def __init__(
        self, modules: Mapping[str, nn.Module], analysis: GraphAnalysis, sites: Sites
    ) -> None:
        self.sites: dict[str, int] = {}
        self.leaves: dict[int, Stack] = {}  # each parameter's modules, by the parameter's address
        self._holder: weakref.ref[nn.Module] | None = None
        for stack in sorted(analysis.module_calls, key=len):
            module = modules.get(stack[-1])
            if module is None or isinstance(module, nn.ParameterList | nn.ParameterDict):
                continue  # a container's weights belong to its parent module
            caller = self.sites.get(stack[-2], 0) if len(stack) > 1 else 0
            self.sites[stack[-1]] = sites.of_module(module, caller).id
            for parameter in filter(torch.is_tensor, parameters_of(module).values()):
                self.leaves.setdefault(address_of(parameter), stack)
            # Watch the module, since torch cannot swap a parameter that has a weak reference.
            if parameters_of(module) or stack[-1] in analysis.identifying_paths:
                self._holder = weakref.ref(module)

    def is_stale(self) -> bool:
        """Whether the model has been freed, so that another model may have its address."""
        return self._holder is not None and self._holder() is None


def is_in_backward(phase: int) -> bool:
    return PHASES[phase] in ("backward", "recompute")


def make_route(
    recording: native.Recording,
    sites: Sites,
    analysis: GraphAnalysis,
    binding: Binding | None,
    place: tuple[int, int],
) -> native.Route:
    base, phase = place
    route = native.Route(recording, analysis.code.number, base)
    known = binding.sites if binding else {}
    if not analysis.is_backward and (analysis.module_calls or analysis.has_backward):
        # Choose the phase as an eager module call does.
        phase = PHASES.index("recompute" if is_in_backward(phase) else "forward")

    def scope_of(stack: Stack, scope: int) -> int:
        for path in stack:
            scope = route.scope(scope, known[path], True) if path in known else scope
        return scope

    def place_of(owner: Owner, scope: int) -> tuple[int, int]:
        return scope_of(owner.stack, scope), PHASES.index(owner.phase) if owner.phase else phase

    for index, call in enumerate(analysis.generated_calls):
        if len(call.parts) < 2 or not call.is_fused:
            start, its = base, place_of(call.owner, base)
        else:
            start = route.scope(base, sites.of_fused_op((analysis.code.number, index)), False)
            its = start, phase
        shares = [
            (*place_of(owner, start), dtype, is_counted, slot)
            for owner, dtype, is_counted, slot in call.parts
        ]
        flags = call.is_fused, call.has_block_mask, call.claims_ops
        route.add_call(*its, call.name, *flags, call.device, shares)
    for partition in analysis.partitions:
        route.add_partition(partition.start, partition.stop)
    for stack, count in analysis.module_calls.items():
        if stack[-1] in known:
            route.add_calls(scope_of(stack, base), phase, count)
    if analysis.is_backward and binding:
        for address, stack in binding.leaves.items():
            route.add_leaf(address, scope_of(stack, base))
    return route
