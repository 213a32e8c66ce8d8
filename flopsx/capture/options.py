"""The options of a profile, checked in one place whichever front end they came through."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from flopsx.capture.modules.gradients import Policy

Detail = Literal["op", "module"]
Timing = Literal["auto", "events", "kernels"]
Logger = Callable[[dict[str, float], int], object]

LOG_EVERY = 50
MOST_TIMELINE_STEPS = 100_000


@dataclass(frozen=True)
class Options:
    """`flopsx.profile()` describes them."""

    detail: Detail = "op"
    skip: int = 0
    every: int = 1
    unused_parameters: Policy = "report"
    timing: Timing = "auto"
    memory: bool = False
    log: Logger | None = None
    log_every: int = LOG_EVERY
    timeline: int = 0

    def __post_init__(self) -> None:
        if self.detail not in get_args(Detail):
            raise ValueError(f'detail must be "op" or "module", not {self.detail!r}')
        _check_choice("unused_parameters", self.unused_parameters, Policy)
        _check_choice("timing", self.timing, Timing)
        check_count("skip", self.skip, least=0)
        check_count("every", self.every, least=1)
        check_count("log_every", self.log_every, least=1)
        if check_count("timeline", self.timeline, least=0) > MOST_TIMELINE_STEPS:
            raise ValueError(f"timeline must be at most {MOST_TIMELINE_STEPS}, not {self.timeline}")
        if not isinstance(self.memory, bool):
            raise TypeError(f"memory must be True or False, not {self.memory!r}")
        if self.log is not None and not callable(self.log):
            kind = type(self.log).__name__
            raise TypeError(f"log must be a function of (scalars, step), not {kind}")

    @property
    def counts_ops(self) -> bool:
        return self.detail == "op"

    @property
    def uses_kernel_records(self) -> bool:
        # "auto" means events until kernel records have passed scripts/test-gpu on real hardware.
        return self.timing == "kernels"


def _check_choice(name: str, value: object, choices: Any) -> None:
    if value not in get_args(choices):
        raise ValueError(f"{name} must be one of {get_args(choices)}, not {value!r}")


def check_count(name: str, value: object, least: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return value
