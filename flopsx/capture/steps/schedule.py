"""Chooses the steps to observe: one in `every`, or as many as cost the job under 1%."""

import math

from flopsx.capture.native import native

FULL_STEPS = 50  # every="auto" observes a run of up to this many steps in full

# The margin below 1% pays for those first steps, and for what no clock shows.
_BUDGET = 0.006
# Until the cost is known, this share of the steps is observed. Afterwards the share stays within
# the bounds, so that both kinds of step keep coming and the cost can be measured again.
_FIRST_SHARE, _LEAST_SHARE, _LARGEST_SHARE = 1 / 2, 1 / 128, 31 / 32
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class FixedSchedule:
    """Observes one step in `every`. A turn is a step's index minus `skip`."""

    def __init__(self, every: int, limit: int | None) -> None:
        self._every, self._limit = every, limit

    def observes(self, turn: int) -> bool:
        return turn % self._every == 0 and not self.is_done(turn)

    def is_done(self, turn: int) -> bool:
        """Whether all the steps that the limit allows come before this turn."""
        return self._limit is not None and turn > (self._limit - 1) * self._every

    def end_observed_step(self) -> None:
        pass


class AutoSchedule:
    """Each turn has a fixed number between 0 and 1, and is observed if that is below the share.

    So the ranks of a job need no collective to agree: a rank with a smaller share observes some of
    the steps that the others do, and no other step is slowed. Multiples of the golden ratio are
    spread evenly, and do not fall in step with a program that does something in every Nth step.
    """

    def __init__(self, log: native.StepLog, limit: int | None) -> None:
        self._log = log
        self._left = math.inf if limit is None else limit
        self._share = _FIRST_SHARE

    def observes(self, turn: int) -> bool:
        return self._left > 0 and (turn < FULL_STEPS or turn * _GOLDEN_RATIO % 1 < self._share)

    def is_done(self, turn: int) -> bool:
        return self._left <= 0

    def end_observed_step(self) -> None:
        self._left -= 1
        if cost := self._log.observation_cost():
            mean, error = cost
            most = max(math.expm1(mean + 2 * error), 1e-9)
            share = (_BUDGET - self._log.fixed_share()) / most
            self._share = min(max(share, _LEAST_SHARE), _LARGEST_SHARE)


def overhead_share(log: native.StepLog) -> float | None:
    """Return the part of an observed step that is flopsx's, or None if noise hides it."""
    mean, error = log.observation_cost() or (0.0, 0.0)
    return -math.expm1(-mean) if mean > 2 * error else None
