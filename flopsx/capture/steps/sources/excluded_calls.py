"""Sets the work of certain functions aside: those that save a checkpoint, or evaluate."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from flopsx.capture.compile.uncompiled import never_compiled, passes_through
from flopsx.capture.native import native
from flopsx.capture.probe.patches import Method, Patch, Patches
from flopsx.capture.steps.excluded import EVALUATION, SAVING

if TYPE_CHECKING:
    from flopsx.capture.steps.excluded import ExcludedPeriods

Place = tuple[str, str, str]  # a module, a class in it or "", and a function of that

TRANSFORMERS: dict[Place, str] = {
    ("transformers.trainer", "Trainer", method): name
    for name, methods in (
        (EVALUATION, ("evaluate", "predict", "evaluation_loop")),
        (SAVING, ("_save_checkpoint", "save_model")),
    )
    for method in methods
}
# Inner functions, since a program may hold the public ones, or pickle them for another process.
SAVERS: dict[Place, str] = dict.fromkeys(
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


class ExcludedCalls(Patches):
    """Only on the thread that `is_stepping`: a save in the background holds no step up."""

    def __init__(
        self,
        excluded: "ExcludedPeriods",
        places: Mapping[Place, str],
        is_stepping: Callable[[], bool],
    ) -> None:
        super().__init__([Patch(*each, partial(self._call, name)) for each, name in places.items()])
        self._excluded = excluded
        self._is_stepping = is_stepping

    @passes_through
    def _call(self, name: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not self._begin(name):
            return method(*args, **kwargs)
        try:
            return method(*args, **kwargs)
        finally:
            self._end(name)

    @never_compiled
    def _begin(self, name: str) -> bool:
        if not self._is_stepping() or native.is_in_module():
            return False
        self._excluded.begin(name)
        return True

    @never_compiled
    def _end(self, name: str) -> None:
        self._excluded.end(name)
