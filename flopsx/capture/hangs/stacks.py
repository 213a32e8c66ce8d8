"""Reads from another thread's Python stack what that thread is doing."""

import re
import traceback
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from flopsx.capture.lines import RUNTIME_FOLDERS

# The first pattern that matches a frame's "file:function" gives the activity.
_ACTIVITIES = {
    "compiling": r"torch/_dynamo/convert_frame\.py|torch/_inductor/(compile_fx|codecache|async_c)"
    r"|triton/compiler/|torch/utils/cpp_extension|flopsx/toolchain/",
    "saving": r"torch/serialization\.py:_?save|safetensors/.*:save|torch/distributed/checkpoint/"
    r"|:save_pretrained$|:_?save_checkpoint$|:save_state$",
    "loading": r"torch/utils/data/dataloader\.py",
    "communicating": r"torch/distributed/(distributed_c10d|_functional_collectives)\.py"
    r"|flopsx/capture/distributed/waits\.py",
}
_PHASES = {"optimizer": r"torch/optim/", "backward": r":_engine_run_backward$"}


class Position(NamedTuple):
    activity: str | None
    module: nn.Module | None
    phase: str | None
    file: str | None
    line: int | None


def position_of(innermost: FrameType) -> Position:
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    names = [f"{each.f_code.co_filename}:{each.f_code.co_name}" for each in frames]

    def first_of(patterns: dict[str, str]) -> str | None:
        found = (key for key, each in patterns.items() if any(re.search(each, x) for x in names))
        return next(found, None)

    calls = (each for each in frames if each.f_code.co_name == "_call_impl")
    module: Any = next((each.f_locals.get("self") for each in calls), None)
    phase = first_of(_PHASES)
    if module is not None:
        phase = "recompute" if phase == "backward" else "forward"
    # The user's own line is better than a library's, and that better than none.
    outside = [each for each in frames if not _is_runtime(each.f_code.co_filename)]
    own = [each for each in outside if "-packages" not in each.f_code.co_filename]
    frame = next(iter(own or outside), None)
    place = (frame.f_code.co_filename, frame.f_lineno) if frame else (None, None)
    return Position(first_of(_ACTIVITIES), module, phase, *place)


def _is_runtime(file: str) -> bool:
    torch_folder, flopsx_folder, standard = RUNTIME_FOLDERS
    is_standard = file.startswith(standard) and "-packages" not in file
    return is_standard or file.startswith((torch_folder, flopsx_folder, "<frozen"))
