"""Counts convolutions in traces from before torch 2.1, which have no strides or padding.

The backward op has the shapes of the input, the weight and the output's gradient. That gives the
shape of the forward op's result too.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from flopsx.traces.reading.operands import Operand, Tensor

OLD_BACKWARD = "aten::cudnn_convolution_backward"
# The positions of the input, the weight and the output's gradient.
_BACKWARD = {"aten::convolution_backward": (1, 2, 0), OLD_BACKWARD: (0, 2, 1)}


class Call(NamedTuple):
    name: str
    arguments: list[Operand]
    results: list[Operand]
    is_upper_bound: bool


class OldConvolutions:
    def __init__(self, recorded: Callable[[str], list[tuple[Operand, ...]]]) -> None:
        self._outputs: defaultdict[tuple[Any, Any], set[Tensor]] = defaultdict(set)
        for name in _BACKWARD:
            for operands in recorded(name):
                if tensors := _tensors_of(operands, _BACKWARD[name]):
                    self._outputs[tensors[0].sizes, tensors[1].sizes].add(tensors[2])

    def call_of(self, name: str, operands: tuple[Operand, ...]) -> Call | None:
        if name in _BACKWARD and (tensors := _tensors_of(operands, _BACKWARD[name])):
            image, weight, output = tensors
            is_transposed = _is_transposed(image, weight, output)
            # Which gradients were wanted is not recorded either.
            arguments: list[Operand] = [
                output,
                image,
                weight,
                *[None] * 4,
                is_transposed,
                None,
                None,
                (True, True),
            ]
            return Call("aten::convolution_backward", arguments, [image, weight], True)
        if name == "aten::convolution" and (tensors := _tensors_of(operands, (0, 1))):
            image, weight = tensors
            if len(outputs := self._outputs[image.sizes, weight.sizes]) == 1:
                (output,) = outputs
                is_transposed = _is_transposed(image, weight, output)
                return Call(name, [*operands[:3], *[None] * 3, is_transposed], [output], False)
        return None


def _tensors_of(operands: tuple[Operand, ...], positions: tuple[int, ...]) -> list[Tensor] | None:
    chosen = [operands[at] for at in positions if at < len(operands)]
    tensors = [each for each in chosen if type(each) is Tensor and len(each.sizes) > 2]
    return tensors if len(tensors) == len(positions) else None


def _is_transposed(image: Tensor, weight: Tensor, output: Tensor) -> bool:
    if image.sizes[1] != output.sizes[1]:
        return weight.sizes[0] == image.sizes[1]
    return output.sizes[-1] > image.sizes[-1]
