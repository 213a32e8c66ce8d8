"""Finds the settings that a graph was traced under, which a new thread would not have."""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from flopsx.capture.probe.patches import Method

_INDUCTOR, _AOT = "torch._inductor.config", "torch._functorch.config"
_TUNING = "coordinate_descent_tuning"  # makes a product with one row a reduction


class Settings(NamedTuple):
    flags: dict[tuple[str, str], bool]  # by the names of the config module and of the option
    devices: dict[Any, int]  # the current index, by module such as torch.cuda

    def read_option(self, read: Method, config: Any, name: str) -> Any:
        """Stand in for reading a compiler option, since some options choose the decompositions."""
        return self.flags.get((config.__name__, name), read(config, name))

    def select_devices(self) -> None:
        """A device without an index, such as "cuda", means the current device of its thread."""
        for backend, index in self.devices.items():
            backend.set_device(index)


def settings_of(
    source: str, device_types: Iterable[str], compiled_with: dict[str, Any]
) -> Settings:
    """Call this on the thread that calls the graph, with the options of its torch.compile()."""
    inductor, aot = sys.modules[_INDUCTOR], sys.modules[_AOT]
    options = inductor.get_config_copy()
    # The program may also have set options after torch.compile(), or only while that compiled.
    options |= {
        name: value
        for name, value in compiled_with.items()
        if name in options and type(value) is bool and value != inductor._config[name].default
    }
    options[_TUNING] = f"'{_TUNING}': True" in source
    flags = {(_INDUCTOR, name): value for name, value in options.items() if type(value) is bool}
    flags |= {(_AOT, name): getattr(aot, name) for name in aot._config if "decomp" in name}
    backends: list[Any] = [getattr(torch, each, None) for each in device_types]
    in_use = (each for each in backends if getattr(each, "is_initialized", bool)())
    chosen = (each for each in in_use if each is not torch.cpu and hasattr(each, "set_device"))
    return Settings(flags, {each: each.current_device() for each in chosen})
