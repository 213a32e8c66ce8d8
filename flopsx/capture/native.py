"""Loads the extension that was built for the running torch."""

import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from flopsx.toolchain.binary import find_or_build
from flopsx.toolchain.target import target_of


def _load() -> ModuleType:
    path = find_or_build(target_of(torch))
    spec = importlib.util.spec_from_file_location("flopsx._native", path)
    if spec is None or spec.loader is None:
        raise ImportError(f"cannot load {path}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import flopsx.capture._native as native
else:
    native = _load()

__all__ = ["native"]
