"""DeepSpeed's names, which scripts also import from its module `profiler`."""

from flopsx.integrations.deepspeed.engine import attach
from flopsx.integrations.deepspeed.loop import from_config
from flopsx.integrations.deepspeed.model_profile import get_model_profile
from flopsx.integrations.deepspeed.profiler import (
    FlopsProfiler,
    get_module_duration,
    get_module_flops,
    get_module_macs,
)
from flopsx.integrations.deepspeed.units import (
    DEFAULT_PRECISION,
    bytes_to_string,
    duration_to_string,
    flops_to_string,
    macs_to_string,
    number_to_string,
    params_to_string,
)

__all__ = [
    "DEFAULT_PRECISION",
    "FlopsProfiler",
    "attach",
    "bytes_to_string",
    "duration_to_string",
    "flops_to_string",
    "from_config",
    "get_model_profile",
    "get_module_duration",
    "get_module_flops",
    "get_module_macs",
    "macs_to_string",
    "number_to_string",
    "params_to_string",
]
