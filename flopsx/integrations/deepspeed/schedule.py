"""Observes the training steps that a DeepSpeed config asks for, and reports on them."""

from typing import Any

import torch.distributed as dist
from torch import nn

from flopsx.capture.warning import warn
from flopsx.facade import Profile, public
from flopsx.integrations.deepspeed.config import Config
from flopsx.integrations.deepspeed.figures import figures_of
from flopsx.integrations.deepspeed.holder import Holder
from flopsx.integrations.deepspeed.report import deliver, report
from flopsx.integrations.deepspeed.summary import StepTimes


class Schedule:
    """Every rank observes, since each may have unused parameters of its own. Rank 0 reports."""

    def __init__(self, model: nn.Module, config: Config) -> None:
        self.config = config
        self.profile: Profile | None = None
        self._model = model
        self._holder = Holder()
        self._step: int | None = None

    @property
    def is_open(self) -> bool:
        return self._holder.source is not None

    @property
    def is_profiling(self) -> bool:
        return self.is_open and self._step == self.config.profile_step

    def open(self, step: int) -> None:
        """Start to observe this step, if the config asks for it and that has not been tried."""
        config = self.config
        if not config.enabled or step == self._step:
            return
        self._step = step
        profiled = step == config.profile_step
        # DDP and ZeRO would fail on an unused parameter before the profiled step is reached.
        if not profiled and not (
            config.unused_parameters == "raise" and step < config.profile_step
        ):
            return
        detail = "op" if profiled else "module"
        try:
            self._holder.start(
                self._model, detail=detail, unused_parameters=config.unused_parameters
            )
        except RuntimeError as error:
            warn(f"step {step} is not observed: {error}")

    def check_gradients(self, engine: Any = None, times: StepTimes | None = None) -> None:
        """Apply the policy for unused parameters. If that raises, print the report first."""
        if (source := self._holder.source) is not None and source.is_running:
            try:
                source.step()
            except RuntimeError:
                self.finish(engine, times)
                raise

    def finish(self, engine: Any = None, times: StepTimes | None = None) -> None:
        source, profiled = self._holder.source, self.is_profiling
        self.abandon()
        if source is None or not profiled:
            return
        try:
            self.profile = public(source.result())
            if not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0:
                root = figures_of(self.profile, self._model)
                text = report(self.profile, root, self.config, engine, times)
                deliver(text, self.config.output_file)
        except Exception as error:
            warn(f"the report of step {self.config.profile_step} could not be made: {error!r}")

    def abandon(self) -> None:
        if self.is_open:
            self._step = None
            self._holder.drop()
