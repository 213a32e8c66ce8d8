"""Gives `generate()` its regions, and times its tokens.

Transformers' `generate` is wrapped. A program's own is found among the frames that call a model,
since pickles and TorchScript would see a wrapper on the program's class.
"""

import inspect
import threading
import time
from collections.abc import Callable, Mapping
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.modules.module_calls import ModuleCalls
from flopsx.capture.modules.sites import Site
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import never_compiled, only_callees_compiled
from flopsx.capture.probe.frames import RunningCall, calling_frames
from flopsx.capture.probe.heap import with_subclasses
from flopsx.capture.probe.patches import Method, Patch
from flopsx.capture.steps.figures import step_times
from flopsx.capture.windows.snapshots import WindowCursor
from flopsx.result.steps import Generation

_FIRST, _BETWEEN = range(2)
# The `generate` methods of these packages end in that of Transformers' GenerationMixin.
_WRAPPED_PACKAGES = ("transformers", "peft")
_RUNS_LATER = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Call:
    """One call of generate(). Of concurrent calls, only the one that `leads` is timed on a GPU.

    A token is out when a model is called again, unless that pass still works on the same token.
    """

    def __init__(self, on_token: Callable[["_Call"], None], leads: bool) -> None:
        self.leads = leads
        self.thread = threading.get_ident()
        self.depth = 1
        self.region = 0
        self.has_called = False
        self.is_speculative = False  # a pass may then give any number of tokens
        self.stage = _FIRST
        self.since = time.perf_counter()
        self.running: RunningCall | None = None  # for a call that was found by its frame
        self._on_token = on_token
        self.is_irregular = False  # its passes take turns, so they cannot each be a token
        self._called: dict[Site, int | None] = {}  # with the place of the call in generate()
        self._patterns: dict[object, int] = {}  # the order in which values of `_called` first came
        self._prompt_end: tuple[int, int | None] | None = None

    def __call__(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if threading.get_ident() != self.thread or site.is_bare or self.depth == 0:
            return
        self.has_called = True
        callers = _callers_in_transformers(is_nested=self.depth > 1)
        self.is_speculative |= "_assisted_decoding" in callers
        if "get_candidates" in callers:  # a draft for the next pass of the main model
            if self._called:
                self._end_token()
        elif "logits_process" not in callers and "encoder" not in callers:
            is_prompt = self.stage == _FIRST and (
                self._continues_prompt(_token_ids(args, kwargs)) or "_prefill" in callers
            )
            if site in self._called and not is_prompt:
                self._end_token()
            self._called[site] = self.running.instruction() if self.running else None

    def _end_token(self) -> None:
        if self.running:
            order = self._patterns.setdefault(tuple(self._called.items()), len(self._patterns))
            self.is_irregular |= order < len(self._patterns) - 1
        self._called.clear()
        self._on_token(self)

    def _continues_prompt(self, ids: torch.Tensor | None) -> bool:
        """Whether the ids are the next slice of the same tensor, and not a token written to it."""
        if ids is None:
            return False
        version = None if ids.is_inference() else ids._version
        start, earlier = int(ids.storage_offset()), self._prompt_end
        self._prompt_end = (start + ids.size(1), version)
        return (
            start > 0 and earlier == (start, version) and (version is not None or ids.size(1) > 1)
        )


class Generating(Probe):
    def __init__(self, context: Context) -> None:
        mixin = ("transformers.generation.utils", "GenerationMixin")
        super().__init__(context, [Patch(*mixin, "generate", self.call)])
        self._logs: list[native.StepLog] = []  # of first tokens and of later ones, made when needed
        self._calls = context.probe(ModuleCalls)
        self._counts = [0, 0]
        self._are_tokens_known = True
        self._open: dict[int, _Call] = {}  # by thread
        self._methods: set[CodeType] = set()  # the program's own `generate` methods
        self._searched: set[CodeType] = set()  # functions of that name whose class was looked for
        self._met: set[Site] = set()

    def start(self) -> None:
        super().start()
        self._learn(with_subclasses(nn.Module))

    def on_site(self, site: Site, module: nn.Module) -> None:
        """Learn of the classes that were defined after the start."""
        if not self.context.is_running or self.context.model is not None:
            return
        owner: Site | None = site
        while owner is not None and owner not in self._met:
            self._met.add(owner)
            self._learn([type(owner.module())])
            if (owner := owner.owner) is None:
                self._search_callers()

    def _search_callers(self) -> None:
        """A new model may have been called by a `generate` of a class that is no owner of it."""
        codes = {each.f_code for each in calling_frames() if each.f_code.co_name == "generate"}
        if not self._open and not codes <= self._searched:
            self._searched |= codes
            self._learn(with_subclasses(nn.Module))

    def on_step(self, index: int, was_observed: bool) -> None:
        if self._open:
            self._current()

    def stop(self) -> None:
        super().stop()
        self._open, self._methods, self._searched, self._met = {}, set(), set(), set()

    def snapshot(self, cursor: WindowCursor, waits: bool) -> Mapping[str, Any]:
        return {"token_logs": [log.read(cursor.number, None) for log in self._logs]}

    def contribute(self, draft: Draft) -> None:
        times = [step_times(log, {}) for log in draft.totals["token_logs"]]
        first, between = times or (None, None)
        if first and draft.rows.timed and self._are_tokens_known:
            draft.fields["generation"] = Generation(first, between)

    def is_open(self) -> bool:
        """Whether this thread is in a call of generate()."""
        call = self._open.get(threading.get_ident())
        return (call is not None and call.running is None) or self._own_frame() is not None

    def _learn(self, kinds: list[type[Any]]) -> None:
        """Note the classes' own `generate` methods. Model calls are watched once there is one."""
        for kind in kinds:
            if hasattr(kind, "generate") and (code := _own_generate(kind)):
                if not self._methods:
                    self._calls.watch(self._on_model_call)
                self._methods.add(code)

    def _own_frame(self) -> FrameType | None:
        """Return the outermost frame of the program's own generate()."""
        frames = calling_frames() if self._methods else ()
        found = [
            each
            for each in frames
            if each.f_code.co_name == "generate" and each.f_code in self._methods
        ]
        return found[-1] if found else None

    def _on_model_call(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._current() or _token_ids(args, kwargs) is None or not (frame := self._own_frame()):
            return
        call = self._begin()
        call.running = RunningCall(frame, lambda has_returned: self._on_freed(call, has_returned))
        call(site, args, kwargs)

    def _on_freed(self, call: _Call, has_returned: bool) -> None:
        if call.thread == threading.get_ident() and not native.is_in_module():
            self._end(call, has_returned)

    def _current(self) -> _Call | None:
        """Return this thread's call, after ending one that has raised."""
        call = self._open.get(threading.get_ident())
        if call and call.running and call.running.instruction() is None:
            call.running.cancel()
            self._end(call, has_ended=False)
            return None
        return call

    @only_callees_compiled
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
        if call := self._current():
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
        self._are_tokens_known &= not call.is_irregular
        self._time_token(call)
        if call.stage == _FIRST:
            call.stage = _BETWEEN
            native.leave(call.region)
            self._enter(call, "decode")

    def _time_token(self, call: _Call) -> None:
        started, call.since = call.since, time.perf_counter()
        if self.context.clock.index < self.context.clock.skip:
            return
        if call.is_speculative and call.stage == _BETWEEN:
            return
        log = self._logs[call.stage]
        facts = (self._counts[call.stage], call.since - started, False, 0.0, 0.0, None, None)
        self._counts[call.stage] += 1
        log.end_step(*facts, 0.0) if call.leads else log.add(native.StepFacts(*facts))

    @never_compiled
    def _end(self, call: _Call, has_ended: bool) -> None:
        call.depth -= 1
        if call.depth == 0:
            native.leave(call.region)
            self._calls.unwatch(call)
            if self._open.get(call.thread) is call:
                del self._open[call.thread]
                if has_ended and call.has_called:
                    self._time_token(call)


def _own_generate(kind: type) -> CodeType | None:
    """Return the code of a class's `generate`, unless a library's wrapper covers that method."""
    method = next((vars(each)["generate"] for each in kind.__mro__ if "generate" in vars(each)), 0)
    method = inspect.unwrap(method) if inspect.isfunction(method) else None
    if not inspect.isfunction(method) or method.__code__.co_flags & _RUNS_LATER:
        return None
    return None if str(method.__module__).split(".")[0] in _WRAPPED_PACKAGES else method.__code__


def _callers_in_transformers(is_nested: bool) -> set[str]:
    """Name the parts of Transformers' generation that lead to the current model call."""
    callers = set()
    for frame in calling_frames():
        module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if name == "generate" and not is_nested:
            break
        if module.startswith("transformers."):
            is_encoder = "encoder" in name and name.endswith("_for_generation")
            callers |= {"encoder" if is_encoder else name, module.rpartition(".")[2]}
    return callers


def _token_ids(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Return a call's first tensor if it holds token ids, which an image decoder's does not."""
    first = next((each for each in (*args, *kwargs.values()) if torch.is_tensor(each)), None)
    if first is None or first.is_nested or first.layout != torch.strided:
        return None
    return first if first.ndim == 2 and first.dtype in (torch.int64, torch.int32) else None
