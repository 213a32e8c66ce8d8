"""What a careful pure-Python profiler costs: hooks that only time each module's forward."""

import time
from typing import Any

from torch import nn


class HookProfiler:
    def __init__(self, model: nn.Module) -> None:
        self.totals: dict[str, list[float]] = {}
        self._started: list[float] = []
        self._handles = []
        for name, module in model.named_modules():
            self.totals[name] = [0, 0.0]
            self._handles.append(module.register_forward_pre_hook(self._enter))
            self._handles.append(module.register_forward_hook(self._leave(self.totals[name])))

    def _enter(self, module: nn.Module, args: Any) -> None:
        self._started.append(time.perf_counter())

    def _leave(self, total: list[float]) -> Any:
        def hook(module: nn.Module, args: Any, output: Any) -> None:
            total[0] += 1
            total[1] += time.perf_counter() - self._started.pop()

        return hook

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def report(self) -> str:
        return "\n".join(f"{name} {calls} {time}" for name, (calls, time) in self.totals.items())
