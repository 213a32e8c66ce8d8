"""Keeps compile time out of modules and steps, and records the reasons for recompiles."""

import contextlib
import re
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.formulas import tap_new_ops
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import never_compiled
from flopsx.capture.probe.patches import Method, Patch
from flopsx.capture.windows.snapshots import WindowCursor
from flopsx.result.caveat import RECOMPILES, Kind

_COMPILING = Kind(
    "compiling", "Compiling took {subject}, which is not charged to any module or step."
)
_MAPPING = Kind(
    "mapping compiled code",
    "Finding the modules in compiled code took {subject}, once for each graph. That is not "
    "charged to any module or step.",
)
_RECOMPILES = Kind(RECOMPILES, "Recompiles of one function in observed steps: {count:,}. {subject}")
_LEAST_MAPPING_SECONDS = 1.0

# A Triton kernel is compiled and tuned in its first launch, which no callback of Dynamo's covers.
# None of these methods runs in a later launch, unlike coordinate_descent_tuning().
_AUTOTUNER = ("torch._inductor.runtime.triton_heuristics", "CachingAutotuner")
_TUNING = [
    (*_AUTOTUNER, "precompile"),
    (*_AUTOTUNER, "benchmark_all_configs"),
    (*_AUTOTUNER, "_coordinate_descent_tuning"),
    # The tuning of combo kernels calls these two directly.
    (*_AUTOTUNER, "_precompile_config"),
    (*_AUTOTUNER, "bench"),
    ("torch._inductor.codegen.multi_kernel", "MultiKernelCall", "benchmark_sub_kernels"),
    ("triton.runtime.autotuner", "Autotuner", "_bench"),
    ("triton.runtime.jit", "JITFunction", "_do_compile"),
]


class Compiler(Probe):
    def __init__(self, context: Context) -> None:
        # The handler's own callbacks will not do: they are shared by all threads, and
        # torch.compiler.reset() removes them.
        handler = ("torch._dynamo.callback", "CompilationCallbackHandler")
        tuning = (Patch(*target, self._tuning) for target in _TUNING)
        super().__init__(context, [Patch(*handler, "install_callbacks", self._compiling), *tuning])
        self._seconds: dict[str, float] = defaultdict(float)  # by kind of work
        self._pausing: set[int] = set()  # threads
        self._recompiles: Counter[str] = Counter()  # by Dynamo's number of a function
        self._reasons: dict[str, str] = {}
        self._failures_seen: dict[Any, int] = {}

    def start(self) -> None:
        super().start()
        self._newest_failure()

    def snapshot(self, cursor: WindowCursor, waits: bool) -> Mapping[str, Any]:
        return {"recompile_seconds": self._seconds["recompiling"]}

    def contribute(self, draft: Draft) -> None:
        draft.fields["recompile_seconds"] = draft.totals["recompile_seconds"]
        if seconds := self._seconds["compiling"] + self._seconds["recompiling"]:
            draft.caveats.append(_COMPILING(f"{seconds:.1f} s"))
        for function, count in self._recompiles.most_common(1):
            draft.caveats.append(_RECOMPILES(self._reasons[function], count))
        if self._seconds["mapping"] >= _LEAST_MAPPING_SECONDS:
            draft.caveats.append(_MAPPING(f"{self._seconds['mapping']:.1f} s"))

    @contextlib.contextmanager
    def _compiling(
        self, install: Method, handler: Any, /, trigger: Any, *args: Any, **kwargs: Any
    ) -> Iterator[Any]:
        compile_id = str(next(iter((*args, *kwargs.values())), ""))  # such as "3/1"
        function, _, version = compile_id.rpartition("/")
        is_recompile = version.isdigit() and version != "0" and native.observed_place() is not None
        if trigger.name == "DYNAMO" and (reason := self._newest_failure()) and is_recompile:
            self._recompiles[function] += 1
            self._reasons[function] = reason
        with contextlib.ExitStack() as stack:
            # Recording a CUDA graph ends in its first replay, which is the user's work.
            if trigger.name != "CUDAGRAPH_RECORDING":
                stack.enter_context(self.excluding("recompiling" if is_recompile else "compiling"))
            yield stack.enter_context(install(handler, trigger, *args, **kwargs))

    @never_compiled
    def _tuning(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        with self.excluding("compiling"):
            return method(*args, **kwargs)

    @contextlib.contextmanager
    def excluding(self, work: Literal["compiling", "recompiling", "mapping"]) -> Iterator[None]:
        """Charge the block to no module or step. "mapping" is flopsx's own reading of a graph."""
        thread = threading.get_ident()
        if thread in self._pausing:
            yield
            return
        token, started = native.mute(), time.perf_counter()
        try:
            self._pausing.add(thread)
            yield
            tap_new_ops()  # the compiler defines some
        finally:
            native.unmute(token)
            self._pausing.discard(thread)
            seconds = time.perf_counter() - started
            self._seconds[work] += seconds
            if work == "mapping":
                self.context.run.add_own_work(seconds)
            else:
                self.context.run.add_compiling(seconds)

    def _newest_failure(self) -> str | None:
        """Describe the guard that has failed since the last call.

        Of several, take the first: Dynamo tries the most recently used compiled version first.
        """
        failures = getattr(sys.modules.get("torch._dynamo.utils"), "guard_failures", {})
        found = None
        for code, reasons in list(failures.items()):
            seen = self._failures_seen.get(code, 0)
            if new := reasons[seen if seen <= len(reasons) else 0 :]:
                guard = (
                    re.sub(r"^\S+/\d+: ", "", str(new[0])).partition("\n")[0].partition("  #")[0]
                )
                name = getattr(code, "co_name", "?")
                found = f"The last guard to fail in {name}(): {guard.strip()[:300]}"
            self._failures_seen[code] = len(reasons)
        return found
