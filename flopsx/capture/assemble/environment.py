"""Describes the device and the software that a profile ran on, without initializing a device."""

import contextlib
import platform
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import nn

from flopsx.capture.modules.contents import parameters_of
from flopsx.result.environment import Environment
from flopsx.result.op import Op
from flopsx.version import __version__


def tf32_settings() -> tuple[bool, bool]:
    """Return whether matrix multiplications, and whether convolutions, are set to run as TF32."""
    backends: Any = torch.backends
    matmul, convolution = backends.cuda.matmul, backends.cudnn.conv
    return matmul.fp32_precision == "tf32", convolution.fp32_precision == "tf32"


def describe(
    ops: Sequence[Op], modules: Iterable[nn.Module | None], tf32: tuple[bool, bool] | None = None
) -> Environment:
    """`tf32` has the settings under which the ops ran. Without it, the current ones are used."""
    runtime = ("ROCm", torch.version.hip) if torch.version.hip else ("CUDA", torch.version.cuda)
    found = Environment(
        cpu_threads=torch.get_num_threads(),
        flopsx_version=__version__,
        torch_version=str(torch.__version__),
        python_version=platform.python_version(),
        runtime_version=" ".join(map(str, runtime)) if runtime[1] else None,
    )
    # After a device error these calls may raise too. The device is then reported as unknown.
    with contextlib.suppress(Exception):
        busiest = _busiest(ops)
        held = set() if busiest == "cpu" else _accelerators_of(modules)
        kind = busiest or next((each.type for each in held), "cpu")
        found = replace(found, device_type=kind)
        devices = [each for each in held if each.type == kind] or [torch.device(kind)]
        names = sorted({name for each in devices if (name := device_name(each))})
        found = replace(found, device_name=" + ".join(names) or None, device_count=len(devices))
        if kind == "cuda" and has_tf32(devices[0]):
            matmul, convolution = tf32 or tf32_settings()
            found = replace(found, tf32_matmul=matmul, tf32_convolution=convolution)
    return found


def device_name(device: torch.device) -> str | None:
    if device.type == "cpu":
        return _cpu_name()
    backend: Any = getattr(torch, device.type, None)
    return str(backend.get_device_name(device)) if hasattr(backend, "get_device_name") else None


def has_tf32(device: torch.device) -> bool:
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(properties.gcnArchName).startswith("gfx942")
    return bool(properties.major >= 8)


def _busiest(ops: Sequence[Op]) -> str | None:
    work = dict.fromkeys(map(attrgetter("device"), ops), 0)
    # A declared cost has no dtype.
    for op in ops if len(work) > 1 else ():
        work[op.device] += (op.flops or 0) + (op.bytes or 0) if op.dtype else 0
    return max(work, key=work.__getitem__, default=None)


def _accelerators_of(modules: Iterable[nn.Module | None]) -> set[torch.device]:
    devices: set[torch.device] = set()
    for module in modules:
        for parameter in () if module is None else parameters_of(module).values():
            if parameter is not None and not parameter.is_cpu:
                devices.add(parameter.device)
        if isinstance(module, nn.DataParallel) and module.device_ids:
            kind = module.src_device_obj.type
            devices.update(torch.device(kind, index) for index in module.device_ids)
    return devices


def _cpu_name() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
