"""Keeps the compiler's own work out of the program's, and notes why it compiles again."""

import contextlib
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from flopsx.capture.formulas import tap_new_ops
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.patches import Method, Patch
from flopsx.result.caveat import RECOMPILES, Caveat, Kind

if TYPE_CHECKING:
    from flopsx.capture._native import Recording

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


class Compiler(Probe):
    """`on_pause` is told of the seconds for which the program stood still."""

    def __init__(self, recording: "Recording", on_pause: Callable[[float], None]) -> None:
        super().__init__(recording)
        self.seconds = 0.0
        self._on_pause = on_pause
        self._mapping_seconds = self.recompile_seconds = 0.0
        self._pausing: set[int] = set()  # threads
        self._recompiles: Counter[str] = Counter()  # by Dynamo's number of a function
        self._reasons: dict[str, str] = {}
        self._failures_seen: dict[Any, int] = {}

    def patches(self) -> list[Patch]:
        # The handler's own callbacks will not do: they are shared by all threads, and
        # torch.compiler.reset() removes them.
        handler = ("torch._dynamo.callback", "CompilationCallbackHandler")
        return [Patch(*handler, "install_callbacks", self._compiling)]

    def start(self) -> None:
        super().start()
        self._newest_failure()

    def caveats(self) -> Iterator[Caveat]:
        if self.seconds:
            yield _COMPILING(f"{self.seconds:.1f} s")
        for function, count in self._recompiles.most_common(1):
            yield _RECOMPILES(self._reasons[function], count)
        if self._mapping_seconds >= _LEAST_MAPPING_SECONDS:
            yield _MAPPING(f"{self._mapping_seconds:.1f} s")
        yield from super().caveats()

    def mapping(self) -> contextlib.AbstractContextManager[None]:
        """Around flopsx's own study of a compiled graph."""

        def add(seconds: float) -> None:
            self._mapping_seconds += seconds

        return self._paused(add)

    @contextlib.contextmanager
    def _compiling(
        self, install: Method, handler: Any, /, trigger: Any, *args: Any, **kwargs: Any
    ) -> Iterator[Any]:
        number = str(next(iter((*args, *kwargs.values())), ""))  # such as "3/1": function, attempt
        function, _, attempt = number.rpartition("/")
        is_again = attempt.isdigit() and attempt != "0" and native.observed_place() is not None
        if trigger.name == "DYNAMO" and (reason := self._newest_failure()) and is_again:
            self._recompiles[function] += 1
            self._reasons[function] = reason

        def add(seconds: float) -> None:
            self.seconds += seconds
            self.recompile_seconds += is_again * seconds

        with contextlib.ExitStack() as stack:
            # Recording a CUDA graph ends in its first replay, which is the user's work.
            if trigger.name != "CUDAGRAPH_RECORDING":
                stack.enter_context(self._paused(add))
            yield stack.enter_context(install(handler, trigger, *args, **kwargs))

    @contextlib.contextmanager
    def _paused(self, add: Callable[[float], None]) -> Iterator[None]:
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
            add(seconds)
            self._on_pause(seconds)

    def _newest_failure(self) -> str | None:
        """Dynamo checks its compiled versions from the last used on, and lists each one's fault."""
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
