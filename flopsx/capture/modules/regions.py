"""Named ranges of a program."""

import functools
import inspect
import threading
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._jit_internal import is_scripting

from flopsx.capture import session
from flopsx.capture.compile.declared import note_traced_region
from flopsx.capture.device.accelerator import expect_accelerator
from flopsx.capture.formulas import Counts, tap_new_ops, to_counts
from flopsx.capture.native import native
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import never_compiled, only_callees_compiled
from flopsx.capture.tasks import Tasks, is_in_event_loop, leave_in_task

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Region:
    """The code of `region` that TorchScript cannot compile. It does not look at base classes."""

    _is_checked = False
    _macs: int
    _flops: int
    _moved: int

    @never_compiled
    def _keep(self, name: str) -> None:
        # torch.compile may trace this and then enter the region in eager code.
        self._name = name
        if not torch.compiler.is_dynamo_compiling():
            self._check()

    def _check(self) -> None:
        name: object = self._name
        if not isinstance(name, str):
            hint = ': write @flopsx.region("name")' if callable(name) else ""
            raise TypeError(f"a region's name must be a str, not {type(name).__name__}{hint}")
        if not name:
            raise ValueError("a region's name must not be empty")
        self._cost: Counts | None = None
        if self._macs or self._flops or self._moved:
            self._cost = to_counts({"macs": self._macs, "flops": self._flops, "bytes": self._moved})
        self._tokens: dict[int, list[int]] = {}  # by thread, innermost last
        self._is_checked = True

    @never_compiled
    def _enter(self) -> None:
        # While torch.compile traces it, a region adds nothing to the graph, which stays whole.
        if torch.compiler.is_dynamo_compiling():
            # note_traced_region() reads these locals from the tracer.
            name, macs, flops, moved = self._name, self._macs, self._flops, self._moved  # noqa: F841
            note_traced_region()
            return
        if not self._is_checked:
            self._check()
        if (running := session.running) and is_in_event_loop():
            self._open(running.context, running.context.probe(Tasks))
        else:
            token = self._open(running.context, None) if running else 0
            self._tokens.setdefault(threading.get_ident(), []).append(token)

    @never_compiled
    def _exit(self) -> None:
        if torch.compiler.is_dynamo_compiling() or not self._is_checked:
            return
        thread = threading.get_ident()
        tokens = self._tokens.get(thread)
        if not leave_in_task(self, in_any_task=not tokens) and tokens:
            native.leave(tokens.pop())
            if not tokens:
                del self._tokens[thread]

    def _open(self, context: Context, tasks: Tasks | None) -> int:
        if native.has_untapped_ops():
            tap_new_ops()
        number = context.sites.of_region(self._name)
        token = tasks.enter(self, number) if tasks else context.recording.enter_region(number)
        if token and self._cost is not None:
            context.sites.regions[number].declares_cost = True
            expect_accelerator(context.recording)
            native.enter_opaque(f"region::{self._name}", self._cost)  # ends with the region
        return token

    def __call__(self, function: _Function) -> _Function:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                f"{function.__name__} runs after its call has returned, so a region around the "
                "call would be empty. Use `with flopsx.region(...)` between its yields."
            )
        around = cast(region, self)
        if inspect.iscoroutinefunction(function):

            @functools.wraps(function)
            async def awaited_in_region(*args: Any, **kwargs: Any) -> Any:
                with around:
                    return await function(*args, **kwargs)

            return cast(_Function, awaited_in_region)

        is_being_compiled = torch.compiler.is_dynamo_compiling

        @only_callees_compiled
        def in_region(*args: Any, **kwargs: Any) -> Any:
            if is_being_compiled():  # a context manager that was made earlier would break the graph
                around._enter()
                return function(*args, **kwargs)
            with around:
                return function(*args, **kwargs)

        # TorchScript compiles the source of `function`, and looks its names up in the wrapper's.
        scope = getattr(function, "__globals__", globals())
        wrapper = types.FunctionType(in_region.__code__, scope, closure=in_region.__closure__)
        return cast(_Function, functools.wraps(function)(wrapper))


class region(_Region):
    """A named range, as a `with` block or a decorator. Outside a profile it does nothing.

    `profile[name]` has all the work done while it was open, and the backward work of its forward.
    `macs`, `flops` and `bytes` declare the cost, for each entry, of kernels in it that bypass the
    dispatcher. They are added to the ops that are seen there. A region follows its asyncio task.
    Within compiled code only its declared cost counts, and within scripted code nothing does.

        with flopsx.region("triton matmul", macs=m * n * k):
            matmul_kernel[grid](a, b, c, m, n, k)
    """

    # The costs are meant as keywords, but TorchScript knows no keyword-only arguments.
    @never_compiled
    def __init__(self, name: str, macs: int = 0, flops: int = 0, bytes: int = 0) -> None:
        # A scripted graph keeps these assignments, which show that a cost is missing.
        self._macs = macs
        self._flops = flops
        self._moved = bytes
        if not is_scripting():
            self._keep(name)

    @never_compiled
    def __enter__(self) -> "region":
        if not is_scripting():
            self._enter()
        return self

    @never_compiled
    def __exit__(self, kind: Any = None, error: Any = None, traceback: Any = None) -> None:
        if not is_scripting():
            self._exit()
