"""Gives `generate()` its regions, and times its tokens.

Generation is prefill until some model is called for the second time, and then decode.
"""

import inspect
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.compile.uncompiled import never_compiled, passes_through
from flopsx.capture.modules.module_calls import ModuleCalls
from flopsx.capture.modules.sites import Site
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.heap import with_subclasses
from flopsx.capture.probe.patches import Method
from flopsx.capture.steps.figures import step_times
from flopsx.capture.steps.sources.model_calls import CalledAgain
from flopsx.capture.windows.snapshots import WindowCursor
from flopsx.result.steps import Generation

_FIRST, _BETWEEN = range(2)


class _Call:
    """One call of generate(). Of concurrent calls, only the one that `leads` is timed on a GPU."""

    def __init__(self, on_token: Callable[["_Call"], None], leads: bool) -> None:
        self.leads = leads
        self.thread = threading.get_ident()
        self.depth = 1
        self.region = 0
        self.has_called = False
        self.stage = _FIRST
        self.since = time.perf_counter()
        self._called_again = CalledAgain(lambda: on_token(self))

    def __call__(self, site: Site, *_: object) -> None:
        if threading.get_ident() == self.thread and not site.is_bare:
            self.has_called = True
            self._called_again(site)


class Generating(Probe):
    """Wraps `generate` in every module class that has such a method, whatever its library."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._logs: list[native.StepLog] = []  # of first tokens and of later ones, made when needed
        self._calls = context.probe(ModuleCalls)
        self._counts = [0, 0]
        self._open: dict[int, _Call] = {}  # by thread
        self._hook: Any = None

    def start(self) -> None:
        for kind in [each for each in with_subclasses(nn.Module) if hasattr(each, "generate")]:
            self._wrap(kind)
        # Without a given model, the program may not have defined its classes yet.
        if self.context.model is None and "__init_subclass__" not in vars(nn.Module):

            @never_compiled
            def on_subclass(kind: Any, /, **kwargs: Any) -> None:
                super(nn.Module, kind).__init_subclass__(**kwargs)  # type: ignore[misc]
                if self._hook is not None:
                    self._wrap(kind)

            self._hook = classmethod(on_subclass)
            setattr(nn.Module, "__init_subclass__", self._hook)  # noqa: B010

    def stop(self) -> None:
        if self._hook is not None and vars(nn.Module).get("__init_subclass__") is self._hook:
            del nn.Module.__init_subclass__
        self._hook = None
        super().stop()
        self._open = {}

    def snapshot(self, cursor: WindowCursor, waits: bool) -> Mapping[str, Any]:
        for log in self._logs if waits else ():
            log.wait_for_device()
        return {"token_logs": [log.read(cursor.number, None) for log in self._logs]}

    def contribute(self, draft: Draft) -> None:
        first, between = [*map(step_times, draft.totals["token_logs"])] or (None, None)
        if first and draft.rows.timed:
            draft.fields["generation"] = Generation(first, between)

    def is_open(self) -> bool:
        return threading.get_ident() in self._open

    def _wrap(self, kind: type) -> None:
        owner = next((each for each in kind.__mro__ if "generate" in vars(each)), None)
        if owner and _runs_in_its_call(vars(owner)["generate"]):
            self.patches.wrap(owner, "generate", self._generate)

    @passes_through
    def _generate(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        if not _makes_tokens(args, kwargs):
            return method(*args, **kwargs)
        return self.call(method, *args, **kwargs)

    @passes_through
    def call(self, function: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function that generates tokens. Inside a module call its passes cannot be seen."""
        if native.is_in_module():
            return function(*args, **kwargs)
        call, has_ended = self._begin(), False
        try:
            result = function(*args, **kwargs)
            has_ended = True
            return result
        finally:
            self._end(call, has_ended)

    @never_compiled
    def _begin(self) -> _Call:
        if call := self._open.get(threading.get_ident()):
            call.depth += 1  # a wrapper's generate() calls its model's
            return call
        if not self._logs:
            self._logs = [
                native.StepLog(self.context.recording, 0, False) for _ in (_FIRST, _BETWEEN)
            ]
            for log in self._logs:
                log.resume()
        call = _Call(self._on_token, leads=not any(each.leads for each in [*self._open.values()]))
        self._open[call.thread] = call
        self._calls.watch(call)
        self._enter(call, "prefill")
        return call

    def _enter(self, call: _Call, region: str) -> None:
        call.region = self.context.recording.enter_region(self.context.sites.of_region(region))
        if call.leads:
            self._logs[call.stage].restart()

    def _on_token(self, call: _Call) -> None:
        self._time_token(call)
        if call.stage == _FIRST:
            call.stage = _BETWEEN
            native.leave(call.region)
            self._enter(call, "decode")

    def _time_token(self, call: _Call) -> None:
        started, call.since = call.since, time.perf_counter()
        if self.context.clock.index < self.context.clock.skip:
            return
        log = self._logs[call.stage]
        facts = (self._counts[call.stage], call.since - started, False, 0.0, 0.0, None, None)
        self._counts[call.stage] += 1
        log.end_step(*facts) if call.leads else log.add(native.StepFacts(*facts))

    @never_compiled
    def _end(self, call: _Call, has_ended: bool) -> None:
        call.depth -= 1
        if call.depth == 0:
            native.leave(call.region)
            self._calls.unwatch(call)
            if self._open.pop(call.thread, None) and has_ended and call.has_called:
                self._time_token(call)


def _runs_in_its_call(method: object) -> bool:
    """Return False for a generator, a coroutine, or a method that TorchScript has to compile."""
    later = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    return (
        inspect.isfunction(method)
        and not any(test(method) or test(inspect.unwrap(method)) for test in later)
        and not hasattr(method, "_torchscript_modifier")
    )


@never_compiled
def _makes_tokens(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Tell a language model's generate(), which takes token ids, from an image decoder's."""
    if args and any(each.__name__ == "GenerationMixin" for each in type(args[0]).__mro__):
        return True
    first = next((each for each in (*args, *kwargs.values()) if torch.is_tensor(each)), None)
    return first is not None and first.ndim == 2 and first.dtype in (torch.int64, torch.int32)
