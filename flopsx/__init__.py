"""Where a PyTorch model's time, FLOPs and parameters go, module by module."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

# Under `python -m flopsx` the current folder leads the path, and may hold a json.py of the user's.
_path = sys.path
if sys.argv[:1] == ["-m"] and "flopsx" in sys.orig_argv:
    sys.path = [*_path[1:], _path[0]]
try:
    from flopsx.facade import Profile, diff, load, merge
    from flopsx.result.cost import Cost
    from flopsx.result.node import Node
    from flopsx.version import __version__ as __version__
finally:
    sys.path = _path

if TYPE_CHECKING:
    from flopsx.capture.formulas import register_formula
    from flopsx.capture.modules.regions import region
    from flopsx.capture.session import uninstall
    from flopsx.measuring.measure import measure
    from flopsx.profiler import Profiler, profile

__all__ = [
    "Cost",
    "Node",
    "Profile",
    "Profiler",
    "diff",
    "load",
    "measure",
    "merge",
    "profile",
    "region",
    "register_formula",
    "uninstall",
]

# These need torch, which a program that only reads results should not have to import.
_CAPTURE_NAMES = {
    "Profiler": "profiler",
    "measure": "measuring.measure",
    "profile": "profiler",
    "region": "capture.modules.regions",
    "register_formula": "capture.formulas",
    "uninstall": "capture.session",
}


def __getattr__(name: str) -> Any:
    if name not in _CAPTURE_NAMES:
        raise AttributeError(f"module 'flopsx' has no attribute {name!r}")
    # All at once: torch.compile cannot trace an import, and may be the first to want `region`.
    for each, module in _CAPTURE_NAMES.items():
        globals()[each] = getattr(import_module(f"flopsx.{module}"), each)
    # Under `flopsx run`, a region may come before the first model, which would start the agent.
    if name == "region" and (boot := sys.modules.get("_flopsx_boot")) and boot.FOLDER:
        boot.start()
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
