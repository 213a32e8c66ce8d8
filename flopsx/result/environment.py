"""The device, software and counting rules of a profile, and the call that it measured."""

from dataclasses import dataclass
from typing import NamedTuple

# Reword this when a rule changes: `diff` warns of profiles that were counted differently.
COUNTING_RULES = (
    "MACs are the multiply-accumulates of products, convolutions, attention and recurrent layers. "
    "FLOPs are 2 × MACs plus all other arithmetic."
)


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
