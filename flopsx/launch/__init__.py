"""Runs a user's program in this process, for `flopsx run`."""
