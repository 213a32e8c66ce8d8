"""Excludes from the steps the calls of functions that save a checkpoint or evaluate."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import never_compiled, only_callees_compiled
from flopsx.capture.probe.patches import Method, Patch
from flopsx.capture.steps.excluded import EVALUATION, SAVING

FunctionPath = tuple[str, str, str]  # a module, a class in it or "", and a function of that

TRANSFORMERS: dict[FunctionPath, str] = {
    ("transformers.trainer", "Trainer", method): name
    for name, methods in (
        (EVALUATION, ("evaluate", "predict", "evaluation_loop")),
        (SAVING, ("_save_checkpoint", "save_model")),
    )
    for method in methods
}
# Inner functions, since a program may hold the public ones, or pickle them for another process.
SAVERS: dict[FunctionPath, str] = dict.fromkeys(
    [
        ("torch.serialization", "", "_save"),
        ("torch.distributed.checkpoint.state_dict_saver", "", "_save_state_dict"),
        ("safetensors.torch", "", "serialize_file"),
        ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained"),
        ("accelerate.accelerator", "Accelerator", "save_state"),
        ("lightning.pytorch.trainer.trainer", "Trainer", "save_checkpoint"),
        ("pytorch_lightning.trainer.trainer", "Trainer", "save_checkpoint"),
    ],
    SAVING,
)


class ExcludedCalls(Probe):
    """`places` maps each function to the name of its region."""

    def __init__(self, context: Context, places: Mapping[FunctionPath, str]) -> None:
        named = {**SAVERS, **places}.items()
        super().__init__(context, [Patch(*each, partial(self._call, name)) for each, name in named])

    @only_callees_compiled
    def _call(self, name: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        if not self._begin(name):
            return method(*args, **kwargs)
        try:
            return method(*args, **kwargs)
        finally:
            self._end(name)

    @never_compiled
    def _begin(self, name: str) -> bool:
        # A save on a background thread delays no step.
        if not self.context.is_stepping() or native.is_in_module():
            return False
        self.context.excluded.begin(name)
        return True

    @never_compiled
    def _end(self, name: str) -> None:
        self.context.excluded.end(name)
