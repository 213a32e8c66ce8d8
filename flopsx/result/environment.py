"""The device, software and counting rules of a profile, and the call or trace that it is of."""

from dataclasses import dataclass
from typing import NamedTuple

# Reword this when a rule changes: `diff` warns of profiles that were counted differently.
COUNTING_RULES = (
    "MACs are the multiply-accumulates of products, convolutions, attention and recurrent layers. "
    "FLOPs are 2 × MACs plus all other arithmetic."
)

# The name of the rows with the work that was launched before a trace began.
BACKLOG = "backlog"


@dataclass(frozen=True, slots=True)
class Environment:
    """The software versions, and the device that did most of the work.

    The model ran on `device_count` such devices. The TF32 flags say whether float32 matrix
    multiplications and convolutions were set to run as TF32.
    """

    device_type: str | None = None
    device_name: str | None = None
    device_count: int = 1
    cpu_threads: int | None = None
    tf32_matmul: bool = False
    tf32_convolution: bool = False
    flopsx_version: str | None = None
    torch_version: str | None = None
    python_version: str | None = None
    runtime_version: str | None = None
    counting_rules: str = COUNTING_RULES


class Call(NamedTuple):
    """The call that `measure()` ran. `text` has its shapes and dtypes: "Net([4×8] float32)".

    `mode` is "train" or "eval", or "mixed" if only some modules are training. Without `backward`,
    the call ran under `no_grad`.
    """

    text: str
    mode: str
    backward: bool


@dataclass(frozen=True, slots=True)
class Trace:
    """The facts of a profile that was read from a trace of `torch.profiler`.

    It has the number and the summed time of the kernels, and of the copies and fills. For the first
    `backlog_seconds`, the device still had work that was launched before the trace began. What was
    recorded of that work kept it busy for `backlog_busy_seconds`. Without step marks, the whole
    trace is one step, and without stacks it has no modules.
    """

    kernels: int
    kernel_seconds: float
    copies: int
    copy_seconds: float
    backlog_seconds: float
    backlog_busy_seconds: float
    has_steps: bool
    has_stacks: bool
