"""Trainable parameters that went without a gradient."""

from collections.abc import Sequence
from typing import NamedTuple

from flopsx.units import excerpt

NEVER_RAN = "its module never ran"
NOT_IN_LOSS = "its module ran, but the result did not reach the loss"
NO_EFFECT = "its module ran, but this parameter had no part in the loss"
SOME_STEPS = "only some steps use it"
# This is true of any parameter without a gradient, so it is the reason when no better one is known.
NO_USE = "no use of it reached the loss"


class UnusedParameter(NamedTuple):
    """A parameter that got a gradient in only `steps_used` of the `steps` that trained its model.

    `size` is its number of elements. `reason` is about the steps in which it got none.
    """

    name: str
    size: int
    reason: str
    steps_used: int
    steps: int


def describe_unused(parameters: Sequence[UnusedParameter]) -> list[str]:
    def describe(each: UnusedParameter) -> str:
        usage = f"used in {each.steps_used} of {each.steps} steps"
        return f"{each.name} ({each.size:,} elements, {usage}): {each.reason}"

    return excerpt(parameters, describe, "unused_parameters")
