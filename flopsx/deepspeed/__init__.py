"""The interface of `deepspeed.profiling.flops_profiler`, measured by flopsx.

DeepSpeed is never imported, and need not be installed.
"""

from flopsx.deepspeed.profiler import *  # noqa: F403
from flopsx.deepspeed.profiler import __all__ as __all__
