"""The implementation of `flopsx.deepspeed`."""
