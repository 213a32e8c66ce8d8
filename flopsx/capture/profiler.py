"""Starting, stepping and stopping a profile."""

import operator
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from flopsx.capture import session
from flopsx.capture.compile.uncompiled import (
    breaks_graphs,
    is_tracing_whole_graph,
    never_compiled,
    runs_while_tracing,
)
from flopsx.capture.modules.gradients import Policy
from flopsx.capture.native import native
from flopsx.capture.options import LOG_EVERY, Detail, Logger, Options, Timing
from flopsx.capture.warning import warn
from flopsx.capture.windows.live import LiveLog
from flopsx.facade import Profile


class Profiler:
    """Made by `flopsx.profile()`. Starting it again after a stop adds to the same totals."""

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        detail: Detail = "op",
        skip: int = 0,
        every: int = 1,
        unused_parameters: Policy = "report",
        timing: Timing = "auto",
        memory: bool = False,
        log: Logger | None = None,
        log_every: int = LOG_EVERY,
        timeline: int = 0,
    ) -> None:
        if model is not None:
            check_model(model)
        options = Options(
            detail=detail,
            skip=skip,
            every=every,
            unused_parameters=unused_parameters,
            timing=timing,
            memory=memory,
            log=log,
            log_every=log_every,
            timeline=timeline,
        )
        self._model = model
        self._session = session.Session(options)
        self._live = None if log is None else LiveLog(log, log_every)
        self._state: Literal["new", "running", "stopped"] = "new"
        self._final: Profile | None = None

    @breaks_graphs
    def start(self) -> "Profiler":
        if self._state == "running":
            raise RuntimeError("this profiler is already running: stop() it before starting again")
        if self._session.is_inherited:
            raise RuntimeError("this profiler belongs to the parent process: make a new one")
        before = self._state
        try:
            self._session.attach(self._model)
            self._state, self._final = "running", None
            return self
        except BaseException:
            self._session.release()
            self._state = before
            raise

    __enter__ = start

    @never_compiled
    def step(self, *, samples: int | None = None, tokens: int | None = None) -> None:
        """Marks the end of a step. `skip` and `every` count these.

        `samples` and `tokens` are the work that it did, for rates and for `diff`.
        """
        if not (torch.compiler.is_dynamo_compiling() and _must_leave_step_out()):
            self._step(samples, tokens)

    @breaks_graphs
    def _step(self, samples: int | None, tokens: int | None) -> None:
        running = self._session
        if self._state != "running":
            self._require_running("step()")
        if samples is not None or tokens is not None:
            samples, tokens = _amount("samples", samples), _amount("tokens", tokens)
        if running.is_running:
            running.end_step(samples, tokens)
            if self._live and self._live.is_due(running.clock.index):
                self._live.send(running.clock.index, self._live_figures, running.run_unprofiled)

    def _live_figures(self) -> dict[str, float]:
        return self._session.live_figures(self._session.live_windows)

    @breaks_graphs
    def window(self) -> Profile:
        """What has been measured since the last call. Windows add up to `result()`.

        It waits for the device. The window's tables are made when they are first read.
        """
        if self._state == "new":
            raise RuntimeError("window() was called before start(): nothing has been profiled")
        return self._session.window(self._session.windows)

    @breaks_graphs
    def result(self) -> Profile:
        """What has been measured so far. It waits for the device."""
        if self._state == "new":
            raise RuntimeError("result() was called before start(): nothing has been profiled")
        profile = self._final or self._session.build_profile()
        if self._state == "stopped":
            self._final = profile
        return profile

    @never_compiled
    def _stop(self) -> None:
        self._require_running("stop()")
        abort(self)
        self._session.check_open_step()

    @never_compiled
    def _exit(self, kind: object, error: object, traceback: object) -> None:
        if self._state == "running":
            self._stop() if error is None else abort(self)

    def _release(self) -> None:
        if self._state == "running":
            self._state = "stopped"
        self._session.release()

    if TYPE_CHECKING:

        def stop(self) -> None: ...
        def __exit__(self, kind: object, error: object, traceback: object) -> None: ...

    else:
        stop = native.guarded_method(_stop, _release)
        __exit__ = native.guarded_method(_exit, _release)

    def _require_running(self, call: str) -> None:
        if self._state == "new":
            raise RuntimeError(f"{call} was called before start(): the profiler is not running")
        if self._state == "stopped":
            raise RuntimeError(f"{call} was called after stop(): the profiler is not running")


def _amount(name: str, value: Any) -> int | None:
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


@runs_while_tracing
def _must_leave_step_out() -> bool:
    if not is_tracing_whole_graph():
        return False
    warn("step() does nothing in a function that is compiled with fullgraph=True: call it outside")
    return True


def profile(
    model: nn.Module | None = None,
    *,
    detail: Detail = "op",
    skip: int = 0,
    every: int = 1,
    unused_parameters: Policy = "report",
    timing: Timing = "auto",
    memory: bool = False,
    log: Logger | None = None,
    log_every: int = LOG_EVERY,
    timeline: int = 0,
) -> Profiler:
    """A profiler for a `with` block, or for `start()` and `stop()`.

    `model` gives the tree its names. Without one, models are found as they are called.
    `detail="module"` times modules only. The first `skip` steps are not observed, and after them
    one in `every` is; both need calls of `step()`. Trainable parameters that get no gradient are
    listed in the result, unless `unused_parameters` is "ignore"; "warn" and "raise" also act at the
    end of the step. `timing` is the source of device times: "events", or "kernels" for CUPTI's
    records of each kernel. `memory` follows allocations, for the peak and for what each module
    holds. Every `log_every` steps, `log` gets a dict of live figures and the steps so far.
    `timeline` keeps so many of the last steps, and the slowest, for a file named *.trace.json.
    """
    return Profiler(
        model,
        detail=detail,
        skip=skip,
        every=every,
        unused_parameters=unused_parameters,
        timing=timing,
        memory=memory,
        log=log,
        log_every=log_every,
        timeline=timeline,
    )


def uninstall() -> None:
    """Takes the taps out of the dispatcher. The next profile puts them back.

    Call it only while no other thread runs torch ops: one that is dispatching could raise.
    """
    if session.running is not None:
        raise RuntimeError("uninstall() was called while a profile is running: stop it first")
    native.uninstall_taps()


def abort(profiler: Profiler) -> None:
    """Stops it without a verdict: a step that was cut short says nothing of gradients."""
    try:
        profiler._session.detach()
        profiler._release()
        profiler._model = None  # its sites remember what is needed, without keeping it alive
    except BaseException:
        profiler._release()
        raise


def session_of(profiler: Profiler) -> session.Session:
    return profiler._session


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        hint = ""
        if isinstance(model, list | tuple | dict):
            hint = ". For several models, pass an nn.ModuleDict of them, or no model"
        elif isinstance(model, type):
            hint = ". Pass an instance, not the class"
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}{hint}")
