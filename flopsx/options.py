"""The options of a profile, declared once for every front end. Importing them needs no torch."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Literal, ParamSpec, TypeVar, get_args

Detail = Literal["op", "module"]
Every = int | Literal["auto"]
StepOn = Literal["auto", "optimizer", "model"]  # what ends a step under `flopsx run`
Timing = Literal["auto", "events", "kernels"]
Policy = Literal["report", "ignore", "warn", "raise"]
Logger = Callable[[dict[str, float], int], object]

MOST_TIMELINE_STEPS = 100_000

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Validated profiler options. The docstring of `flopsx.profile()` explains each of them.

    An option with a `help` text is also a flag of `flopsx run`. `least` is a number's minimum.
    """

    detail: Detail = field(default="op", metadata={"help": '"module" only times modules'})
    skip: int = field(default=0, metadata={"least": 0, "help": "leave out the first N steps"})
    every: Every = field(
        default=1,
        metadata={"least": 1, "help": 'observe one step in N; "auto" keeps the cost under 1%'},
    )
    unused_parameters: Policy = "report"
    timing: Timing = field(
        default="auto",
        metadata={"help": "the source of GPU times: CUDA events, or a record of each kernel"},
    )
    memory: bool = field(
        default=False, metadata={"help": "follow allocations: the peak, and which modules hold it"}
    )
    lines: bool = field(
        default=False, metadata={"help": "give the time outside ops to lines of source"}
    )
    hang_after: float | None = field(
        default=None,
        metadata={"help": "how long no progress is a hang (default: by the usual step, 30 to 300)"},
    )
    log: Logger | None = None
    log_every: int = field(default=50, metadata={"least": 1})
    timeline: int = field(
        default=0,
        metadata={
            "least": 0,
            "help": "keep the last N steps and the slowest (default: 3 for a *.trace.json output)",
        },
    )

    def __post_init__(self) -> None:
        if self.detail not in get_args(Detail):
            raise ValueError(f'detail must be "op" or "module", not {self.detail!r}')
        _check_choice("unused_parameters", self.unused_parameters, Policy)
        _check_choice("timing", self.timing, Timing)
        if isinstance(self.every, str) and self.every != "auto":
            raise ValueError(f'every must be a number of steps or "auto", not {self.every!r}')
        for name, option in self.__dataclass_fields__.items():
            if "least" in option.metadata and (name, getattr(self, name)) != ("every", "auto"):
                check_count(name, getattr(self, name), option.metadata["least"])
        if self.timeline > MOST_TIMELINE_STEPS:
            raise ValueError(f"timeline must be at most {MOST_TIMELINE_STEPS}, not {self.timeline}")
        for name in ("memory", "lines"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        if (seconds := self.hang_after) is not None:
            if isinstance(seconds, bool) or not isinstance(seconds, int | float):
                raise TypeError(f"hang_after must be a number of seconds, not {seconds!r}")
            if not seconds > 0:
                raise ValueError(f"hang_after must be above 0, not {seconds}")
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


def takes_options(
    without: Collection[str] = (),
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Give a function with `**options` the signature of the options, apart from those named."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        left_out = {*without, *signature.parameters}
        more = [p for p in inspect.signature(Options).parameters.values() if p.name not in left_out]
        names = frozenset(each.name for each in (*own, *more))

        @functools.wraps(function)
        def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            for name in kwargs:
                if name not in names:
                    called = function.__qualname__
                    raise TypeError(f"{called}() got an unexpected keyword argument {name!r}")
            return function(*args, **kwargs)

        vars(checked)["__signature__"] = signature.replace(parameters=[*own, *more])
        return checked

    return decorate


def _check_choice(name: str, value: object, choices: Any) -> None:
    if value not in get_args(choices):
        raise ValueError(f"{name} must be one of {get_args(choices)}, not {value!r}")


def check_count(name: str, value: object, least: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return value
