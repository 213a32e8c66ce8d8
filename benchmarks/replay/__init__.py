"""Drives the live profiler with the launches and kernels of traces from real GPUs."""
