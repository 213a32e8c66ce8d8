"""DeepSpeed's `FlopsProfiler`, on top of a flopsx profiler."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn

from flopsx.capture.source import check_model
from flopsx.integrations.deepspeed.config import Config, OutputFile, check_settings
from flopsx.integrations.deepspeed.figures import Figures, Ignored, check_ignored, figures_of
from flopsx.integrations.deepspeed.holder import Holder
from flopsx.integrations.deepspeed.report import deliver, report, top_modules_by_depth
from flopsx.integrations.deepspeed.summary import has_expert_tensor_parallelism
from flopsx.integrations.deepspeed.units import (
    duration_to_string,
    macs_to_string,
    number_to_string,
    params_to_string,
)

# The profilers that hold figures, oldest first. DeepSpeed keeps them on the user's modules.
_with_figures: "weakref.WeakKeyDictionary[FlopsProfiler, None]" = weakref.WeakKeyDictionary()


class FlopsProfiler:
    """Measures `model` from `start_profile()` to `stop_profile()`.

    The figures can be read from the start until `end_profile()`. `ds_engine` adds the layout of
    the job to the report. `func_patched` is true while work is being counted.
    """

    # Set by print_model_profile().
    flops: int
    macs: int
    params: int

    def __init__(
        self, model: nn.Module, ds_engine: Any = None, recompute_fwd_factor: float = 0.0
    ) -> None:
        check_model(model)
        check_settings(recompute_fwd_factor=recompute_fwd_factor)
        self.model = model
        self.ds_engine = ds_engine
        self.recompute_fwd_factor = recompute_fwd_factor
        self.started = False
        self.func_patched = False
        self._holder = Holder()
        self._ignored: Ignored = ()

    def start_profile(self, ignore_list: Iterable[Any] | None = None) -> None:
        """Start counting from zero. The modules or classes in `ignore_list` are left out."""
        self._ignored = check_ignored("ignore_list", ignore_list)
        self._restart()
        self.started = True

    def stop_profile(self) -> None:
        self._holder.stop()
        self.func_patched = False

    def reset_profile(self) -> None:
        """Set the figures to zero. A running profile goes on."""
        was_running = self.func_patched
        self._restart()
        if not was_running:
            self.stop_profile()

    def end_profile(self) -> None:
        self._holder.drop()
        self.started = self.func_patched = False
        _with_figures.pop(self, None)

    def get_total_flops(self, as_string: bool = False) -> int | str:
        flops = self._figures().flops
        return number_to_string(flops) if as_string else flops

    def get_total_macs(self, as_string: bool = False) -> int | str:
        macs = self._figures().macs
        return macs_to_string(macs) if as_string else macs

    def get_total_duration(self, as_string: bool = False) -> float | str:
        seconds = self._figures().seconds
        return duration_to_string(seconds) if as_string else seconds

    def get_total_params(self, as_string: bool = False) -> int | str:
        params = self._figures().params
        return params_to_string(params) if as_string else params

    def is_expert_tensor_parallelism_enabled(self) -> bool:
        return has_expert_tensor_parallelism(self.model)

    def print_model_profile(
        self,
        profile_step: int = 1,
        module_depth: int = -1,
        top_modules: int = 1,
        detailed: bool = True,
        output_file: OutputFile = None,
    ) -> None:
        """`profile_step` only labels the report. Without a started profile, nothing is printed."""
        check_settings(module_depth=module_depth, top_modules=top_modules, output_file=output_file)
        if not self.started:
            return
        profile = self._holder.result()
        root = figures_of(profile, self.model, self._ignored)
        self.flops, self.macs, self.params = root.flops, root.macs, root.params
        config = Config(
            profile_step=profile_step,
            module_depth=module_depth,
            top_modules=top_modules,
            detailed=detailed,
            recompute_fwd_factor=self.recompute_fwd_factor,
        )
        deliver(report(profile, root, config, self.ds_engine), output_file)

    def print_model_aggregated_profile(self, module_depth: int = -1, top_modules: int = 1) -> None:
        check_settings(module_depth=module_depth, top_modules=top_modules)
        if self._holder.source is None:
            print("There are no figures before start_profile() or after end_profile().")
            return
        deliver("\n".join(top_modules_by_depth(self._figures(), module_depth, top_modules)), None)

    def _restart(self) -> None:
        self.stop_profile()
        self.func_patched = True
        try:
            self._holder.start(self.model)
        except BaseException:
            self.end_profile()
            raise
        _with_figures.pop(self, None)
        _with_figures[self] = None

    def _figures(self) -> Figures:
        return figures_of(self._holder.result(), self.model, self._ignored)


def get_module_flops(module: nn.Module) -> int:
    return sum(each.flops for each in _figures_at(module))


def get_module_macs(module: nn.Module) -> int:
    return sum(each.macs for each in _figures_at(module))


def get_module_duration(module: nn.Module) -> float:
    return sum(each.seconds for each in _figures_at(module))


def _figures_at(module: nn.Module) -> list[Figures]:
    """Return the module's figures under each parent that called it."""
    for profiler in reversed(list(_with_figures)):
        root = profiler._figures()
        if module is profiler.model:
            return [root]
        if found := [each for level in root.levels() for each in level if each.module is module]:
            return found
    raise RuntimeError(
        f"this {type(module).__name__} is not in the model of a FlopsProfiler that is between "
        "start_profile() and end_profile()"
    )
