"""Turns a trace of `torch.profiler` into a profile. Only its counts need torch."""
