"""Finds the outermost module calls in Dynamo's graph, and their input tensors."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from flopsx.capture.compile.graph.retrace import source_of
from flopsx.capture.compile.graph.shapes import Sizes

# Dynamo's graph has no keywords. These two are told by the names that the caller gave them.
_KEYWORD = re.compile(r"\b(input_ids|attention_mask)\W*$")


class _Input(NamedTuple):
    keyword: str | None
    position: int | None  # among the graph's arguments; None for a tensor that the graph computes
    sizes: str
    dtype: torch.dtype


class OutermostCall(NamedTuple):
    path: str
    type: str
    has_grad: bool | None  # None if the graph leaves grad mode as its caller has it
    inputs: tuple[_Input, ...]
    symbols: dict[str, int]  # the position of each size symbol among the graph's arguments

    def arguments(self, given: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the call's tensors. Meta tensors stand for those that do not exist yet."""
        args, kwargs = [], {}
        sizes = Sizes({name: given[at] for name, at in self.symbols.items()})
        for each in self.inputs:
            if each.position is not None:
                tensor = given[each.position]
            elif (shape := sizes.of(each.sizes)) is not None:
                tensor = torch.empty(shape, dtype=each.dtype, device="meta")
            else:
                return (), {}
            if each.keyword:
                kwargs[each.keyword] = tensor
            else:
                args.append(tensor)
        return tuple(args), kwargs


def outermost_calls(graph: fx.Graph) -> list[OutermostCall]:
    """List each module once. A module that is called several times is listed without inputs."""
    positions = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
    values = {at: node.meta.get("example_value") for node, at in positions.items()}
    symbols = {str(value): at for at, value in values.items() if isinstance(value, torch.SymInt)}
    call_of: dict[fx.Node, tuple[str, str]] = {}
    modes: dict[tuple[str, str], bool | None] = {}
    operands: dict[tuple[str, str], dict[fx.Node, None]] = {}
    types: dict[str, str] = {}
    has_grad: bool | None = None
    before_inference: list[bool | None] = []
    for node in graph.nodes:
        name = getattr(node.target, "__name__", None)
        if name == "_set_grad_enabled":
            has_grad = bool(node.args[0])
        elif name == "_enter_inference_mode":
            before_inference.append(has_grad)
            has_grad = not node.args[0]
        elif name == "_exit_inference_mode" and before_inference:
            has_grad = before_inference.pop()
        elif node not in positions and (modules := node.meta.get("nn_module_stack")):
            key, (path, kind) = next(iter(modules.items()))
            types[path] = getattr(kind, "__name__", "a module")
            call = call_of[node] = path, key
            modes.setdefault(call, has_grad)
            outside = (each for each in node.all_input_nodes if call_of.get(each) != call)
            operands.setdefault(call, {}).update(dict.fromkeys(outside))

    found: dict[str, OutermostCall] = {}
    for call, nodes in operands.items():
        path, mode = call[0], modes[call]
        if earlier := found.get(path):
            mode = mode if earlier.has_grad is False else earlier.has_grad
            found[path] = earlier._replace(has_grad=mode, inputs=())
        else:
            inputs = filter(None, (_input_of(each, path, positions.get(each)) for each in nodes))
            found[path] = OutermostCall(path, types[path], mode, tuple(inputs), symbols)
    return list(found.values())


def _input_of(node: fx.Node, path: str, position: int | None) -> _Input | None:
    value, source = node.meta.get("example_value"), source_of(node)
    is_modules_own = source.startswith(f"{path}.") or node.op == "get_attr"
    if not torch.is_tensor(value) or isinstance(value, torch.nn.Parameter) or is_modules_own:
        return None
    keyword = _KEYWORD.search(source or node.name)
    sizes = ", ".join(map(str, value.shape))
    return _Input(keyword[1] if keyword else None, position, sizes, value.dtype)
