"""Finds each weight's module, for modules that multiply by a child's weight without calling it."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from torch import fx, nn

from flopsx.capture.modules.contents import CHILDREN_FIELD, PARAMETERS_FIELD

_CHILD = re.compile(rf"\.{CHILDREN_FIELD}\['([^']*)'\]")
_PARAMETER = re.compile(rf"(.*)\.{PARAMETERS_FIELD}\['[^']*'\]")


def holders_of(graph: fx.GraphModule, args: Sequence[Any]) -> list[str | None]:
    """Return the path of the module that holds each input of Dynamo's graph, if it is a weight."""
    holders: list[str | None] = []
    for node, value in zip(graph.graph.find_nodes(op="placeholder"), args, strict=False):
        name = getattr(getattr(node, "_dynamo_source", None), "name", "")
        found = _PARAMETER.fullmatch(name() if callable(name) else name)
        is_weight = type(value) is nn.Parameter and value.dim() > 1
        holders.append(_CHILD.sub(r".\1", found[1]) if found and is_weight else None)
    return holders


def with_child(stack: tuple[str, ...], holders: Iterable[str | None]) -> tuple[str, ...]:
    """Extend a product's module stack by the child that holds one of its operands, if any."""
    inside = (stack[-1] if stack else "L['self']") + "."
    child = next((each for each in holders if each and each.startswith(inside)), None)
    return (*stack, child) if child else stack
