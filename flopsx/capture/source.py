"""The one interface through which front ends mark steps and read results."""

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from flopsx.capture.assemble.profile import assemble, take_snapshot
from flopsx.capture.memory.allocations import Allocations
from flopsx.capture.modules.gradients import Gradients
from flopsx.capture.native import native
from flopsx.capture.probe.patches import Method
from flopsx.capture.session import Session
from flopsx.capture.steps.sources.generation import Generating
from flopsx.capture.warning import warn
from flopsx.capture.windows.live import live_figures
from flopsx.capture.windows.snapshots import WindowCursor
from flopsx.options import Options
from flopsx.result.profile import ProfileData


class StepSource(Session):
    """A session whose steps a front end marks by calling `step()`.

    Subclasses in `steps/sources` find the steps of a trainer, or of an unmodified program.
    """

    def __init__(self, options: Options, limit: int | None = None) -> None:
        super().__init__(options, limit)
        self._windows, self._logged = WindowCursor(0), WindowCursor(1)
        # Gives a window the hardware that live figures such as MFU are judged against.
        self.with_peaks: Callable[[ProfileData], ProfileData] = lambda window: window
        self._logger = options.log
        self._latest: ProfileData | None = None

    @property
    def is_running(self) -> bool:
        return self.context.is_running

    @property
    def steps(self) -> int:
        """The number of steps that have ended, observed or not."""
        return self.context.clock.index

    def stop(self) -> None:
        """Stop, and then warn of or raise for unused parameters, as the options say."""
        self.abort()
        if gradients := self.context.probes.get(Gradients):
            gradients.check_open_step()

    def generating(self, function: Method) -> Method:
        """Wrap a function that generates tokens, so that it gets the prefill and decode regions."""
        return partial(self.context.probe(Generating).call, function)

    def result(self, *, waits: bool = True) -> ProfileData:
        """Return all that has been measured. Without `waits`, unfinished kernels have no time."""
        totals = take_snapshot(self.context, WindowCursor(None), waits)

        def build() -> ProfileData:
            # Freeing a profile takes time too. Holding this one moves that out of the steps.
            self._latest = assemble(self.context, totals, is_window=False)
            return self._latest

        return self.context.run_unprofiled(build)

    def window(self) -> tuple[Mapping[str, Any], Callable[[], ProfileData]]:
        """End a window. Return its totals, and a slow function that builds its profile."""
        totals = take_snapshot(self.context, self._windows, waits=True)
        return totals.values(), partial(assemble, self.context, totals, is_window=True)

    def live_figures(self, cursor: WindowCursor | None = None) -> dict[str, float]:
        """End a window without waiting for the device, and return its figures for a logger."""
        totals = take_snapshot(self.context, cursor or self._windows, waits=False)

        def figures() -> dict[str, float]:
            window = self.with_peaks(assemble(self.context, totals, is_window=True))
            memory = self.context.probes.get(Allocations)
            return live_figures(window, memory.peak_bytes() if memory else None)

        return self.context.run_unprofiled(figures)

    def log_if_due(self, step: int) -> None:
        """Call the `log` option with the live figures, if `step` is a multiple of `log_every`."""
        if (logger := self._logger) is None or step % self.context.options.log_every:
            return
        try:
            if scalars := self.live_figures(self._logged):
                self.context.run_unprofiled(lambda: logger(scalars, step))
        except Exception as error:
            self._logger = None
            warn(f"log raised {error!r}, and is not called again. Profiling goes on.")


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        hint = ""
        if isinstance(model, list | tuple | dict):
            hint = ". For several models, pass an nn.ModuleDict of them, or no model"
        elif isinstance(model, type):
            hint = ". Pass an instance, not the class"
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}{hint}")


def check_amount(name: str, value: Any) -> int | None:
    """Return the user's count of samples or tokens as an int."""
    if value is None:
        return None
    if type(value) is not int:
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            raise TypeError(
                f"{name} is a tensor on {value.device}, and reading it would wait for that device: "
                "pass an int, such as a size"
            )
        try:
            number: int = native.call_muted(lambda: operator.index(value))
        except TypeError:
            raise TypeError(f"{name} must be an int, not {type(value).__name__}") from None
        if isinstance(value, bool):
            raise TypeError(f"{name} must be an int, not bool")
        value = number
    if not 0 <= value < 2**63:
        raise ValueError(f"{name} must be from 0 to 2**63 - 1, not {value}")
    return int(value)
