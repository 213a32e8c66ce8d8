"""The public `Profiler`, which checks the user's calls and wraps the data that capture returns."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from flopsx.capture.probe.dynamo import (
    breaks_graphs,
    is_tracing_whole_graph,
    never_compiled,
    runs_while_tracing,
)
from flopsx.capture.session import guarded_method
from flopsx.capture.source import StepSource, check_amount, check_model
from flopsx.capture.warning import warn
from flopsx.facade import Profile, public
from flopsx.options import Options, takes_options
from flopsx.result.profile import ProfileData


class Profiler:
    """Made by `flopsx.profile()`. Starting it again after a stop adds to the same totals."""

    @takes_options()
    def __init__(self, model: nn.Module | None = None, **options: Any) -> None:
        if model is not None:
            check_model(model)
        self._model = model
        self._source = StepSource(Options(**options))
        self._state: Literal["new", "running", "stopped"] = "new"
        self._final: Profile | None = None

    @breaks_graphs
    def start(self) -> "Profiler":
        if self._state == "running":
            raise RuntimeError("this profiler is already running: stop() it before starting again")
        if self._source.context.is_inherited:
            raise RuntimeError("this profiler belongs to the parent process: make a new one")
        before = self._state
        try:
            self._source.start(self._model)
            self._state, self._final = "running", None
            return self
        except BaseException:
            self._source.release()
            self._state = before
            raise

    __enter__ = start

    @never_compiled
    def step(self, *, samples: int | None = None, tokens: int | None = None) -> None:
        """Mark the end of a step. `skip` and `every` count these calls.

        `samples` and `tokens` are the work that the step did, for rates and for `diff`.
        """
        if not (torch.compiler.is_dynamo_compiling() and _must_leave_step_out()):
            self._step(samples, tokens)

    @breaks_graphs
    def _step(self, samples: int | None, tokens: int | None) -> None:
        source = self._source
        if self._state != "running":
            self._require_running("step()")
        if samples is not None or tokens is not None:
            samples, tokens = check_amount("samples", samples), check_amount("tokens", tokens)
        if source.is_running:  # not in a forked child
            source.step(samples, tokens)
            source.log_if_due(source.steps)

    @breaks_graphs
    def window(self) -> Profile:
        """Return what has been measured since the last call. Windows add up to `result()`.

        This waits for the device. The window's tables are made when they are first read.
        """
        if self._state == "new":
            raise RuntimeError("window() was called before start(): nothing has been profiled")
        totals, build = self._source.window()
        return _Deferred.of(build, {name: totals[name] for name in ("steps", "samples", "tokens")})

    @breaks_graphs
    def result(self) -> Profile:
        """Return what has been measured so far. This waits for the device."""
        if self._state == "new":
            raise RuntimeError("result() was called before start(): nothing has been profiled")
        profile = self._final or public(self._source.result())
        if self._state == "stopped":
            self._final = profile
        return profile

    @never_compiled
    def _stop(self) -> None:
        self._require_running("stop()")
        self._end(self._source.stop)

    @never_compiled
    def _exit(self, kind: object, error: object, traceback: object) -> None:
        if self._state == "running":
            self._end(self._source.stop if error is None else self._source.abort)

    def _end(self, stop: Callable[[], None]) -> None:
        self._state = "stopped"
        try:
            stop()
        finally:
            self._model = None  # a stopped profiler keeps no model alive

    def _release(self) -> None:
        if self._state == "running":
            self._state = "stopped"
        self._source.release()

    if TYPE_CHECKING:

        def stop(self) -> None: ...
        def __exit__(self, kind: object, error: object, traceback: object) -> None: ...

    else:
        stop = guarded_method(_stop, _release)
        __exit__ = guarded_method(_exit, _release)

    def _require_running(self, call: str) -> None:
        if self._state == "new":
            raise RuntimeError(f"{call} was called before start(): the profiler is not running")
        if self._state == "stopped":
            raise RuntimeError(f"{call} was called after stop(): the profiler is not running")


class _Deferred(Profile):
    """A window with only a few fields. Reading any other attribute turns it into a full Profile."""

    @staticmethod
    def of(build: Callable[[], ProfileData], known: dict[str, Any]) -> Profile:
        profile = object.__new__(_Deferred)
        object.__getattribute__(profile, "__dict__").update(known, _build=build)
        return profile

    def __getattribute__(self, name: str) -> Any:
        state = object.__getattribute__(self, "__dict__")
        if name not in state and (build := state.get("_build")):
            state.update(vars(build()))
            object.__setattr__(self, "__class__", Profile)
            state.pop("_build", None)
        return object.__getattribute__(self, name)


@runs_while_tracing
def _must_leave_step_out() -> bool:
    if not is_tracing_whole_graph():
        return False
    warn("step() does nothing in a function that is compiled with fullgraph=True: call it outside")
    return True


@takes_options()
def profile(model: nn.Module | None = None, **options: Any) -> Profiler:
    """Make a profiler for a `with` block, or for `start()` and `stop()`.

    `model` gives the tree its names. Without one, models are found as they are called.
    `detail="module"` times modules only. The first `skip` steps are not observed, and after them
    one in `every` is; both need calls of `step()`. `every="auto"` observes as many as cost under
    1%. Trainable parameters that get no gradient are listed in the result, unless
    `unused_parameters` is "ignore"; "warn" and "raise" also act at the end of the step. `timing` is
    the source of device times: "events", or "kernels" for CUPTI's records of each kernel. `memory`
    follows allocations, for the peak and for what each module holds. Every `log_every` steps, `log`
    gets a dict of live figures and the steps so far.
    `timeline` keeps so many of the last steps, and the slowest, for a file named *.trace.json.
    `lines` gives the time outside ops, and reads of tensors' values, to lines of source.
    With `hang_after`, so many seconds without progress are reported as a hang.
    """
    return Profiler(model, **options)
