"""Keeps a trace of a graph from touching the process-wide state that the program can see.

torch's tracers switch global state, and put it back afterwards. Meanwhile other threads would run
under that state, and their own changes to it would be undone. So the tracing thread gets stand-ins
for the functions that do this, while every other thread gets the originals.
"""

import contextlib
import functools
import importlib
import inspect
import itertools
import threading
from collections.abc import Iterator
from types import FunctionType, SimpleNamespace
from typing import Any

from flopsx.capture.probe.dynamo import only_callees_compiled
from flopsx.capture.probe.patches import Method, Patch, Patches

_AOT = "torch._functorch.aot_autograd"
_AOT_COMPILE = "torch._functorch._aot_autograd.graph_compile"
_MODE = ("torch.utils._python_dispatch", "TorchDispatchMode")

_SKIPPED_CONTEXTS = [
    (_AOT, "", "preserve_rng_state"),  # rewinds the generators, from which fake tensors never draw
    (_AOT, "", "patch"),  # disables torch.cuda.set_rng_state
    ("torch.autograd", "", "detect_anomaly"),
    ("torch._logging", "", "hide_warnings"),
    # These keep the compiler's statistics, and the names of its graphs.
    (_AOT, "", "dynamo_timed"),
    (_AOT_COMPILE, "", "dynamo_timed"),
    (_AOT_COMPILE, "", "track_graph_compiling"),
]
_SKIPPED_CALLS = [
    (_AOT, "", "should_use_local_autograd_cache"),
    (_AOT, "", "should_use_remote_autograd_cache"),
    ("warnings", "catch_warnings", "__enter__"),
    ("warnings", "catch_warnings", "__exit__"),
    ("warnings", "", "filterwarnings"),
    ("warnings", "", "simplefilter"),
    # The original compile has already shown any warnings and logs.
    ("warnings", "", "_showwarnmsg"),
    ("logging", "Logger", "handle"),
]
# These set global flags of their modules, such as the one that makes compiled functions raise.
_WITH_OWN_GLOBALS = [
    ("torch.fx._symbolic_trace", "Tracer", "trace"),
    (*_MODE, "__enter__"),
    (*_MODE, "__exit__"),
]


@contextlib.contextmanager
def isolated(read_option: Method) -> Iterator[Patches]:
    """Give the calling thread the stand-ins. The caller must keep others from compiling.

    `read_option` is the stand-in for reading the compiler's options, which some releases of torch
    share between threads.
    """
    thread = threading.get_ident()

    def on_this_thread(stand_in: Method) -> Method:
        @only_callees_compiled
        def around(original: Method, /, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                return stand_in(original, *args, **kwargs)
            return original(*args, **kwargs)

        return around

    copy_of = functools.cache(_with_own_globals)
    stand_ins: list[tuple[list[tuple[str, str, str]], Method]] = [
        (_SKIPPED_CONTEXTS, lambda *_, **__: contextlib.nullcontext()),
        (_SKIPPED_CALLS, _nothing),
        ([("torch.utils._config_module", "ConfigModule", "__getattr__")], read_option),
        # Without anomaly mode a backward node has an empty stack trace. torch 2.11 then keeps the
        # last one, takes the node for a sum of gradients, and does not record its module.
        ([("torch.fx.traceback", "", "set_stack_trace")], lambda keep, stack: keep(stack or [""])),
        (_WITH_OWN_GLOBALS, lambda original, *args, **kwargs: copy_of(original)(*args, **kwargs)),
    ]
    patches = Patches(
        Patch(*target, on_this_thread(each)) for targets, each in stand_ins for target in targets
    )
    aot = vars(importlib.import_module(_AOT))
    numbers = aot["AOT_COUNTER"]
    try:
        aot["AOT_COUNTER"] = itertools.count()  # its numbers appear in generated code
        patches.apply()
        yield patches
    finally:
        patches.undo()
        aot["AOT_COUNTER"] = numbers


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _with_own_globals(method: Method) -> FunctionType:
    function = inspect.unwrap(method)  # Dynamo wraps FX's tracer, and is off on this thread anyway
    # FX patches nn.Module and other functions to see their calls, which tracing ops does not need.
    patcher = SimpleNamespace(patch=_nothing, patch_method=_nothing, visit_once=_nothing)
    names = function.__globals__ | {
        "_new_patcher": lambda: contextlib.nullcontext(patcher),
        "set_is_in_mode_without_ignore_compile_internals": _nothing,
        "_set_in_torch_dispatch_mode": _nothing,
    }
    return FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
