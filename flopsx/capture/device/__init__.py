"""Probes for accelerators: graph replays, kernel records and waits between streams."""
