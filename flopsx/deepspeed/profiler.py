"""Scripts import DeepSpeed's interface from its module of this name too."""

from flopsx.deepspeed import *  # noqa: F403
