"""Parallel training strategies, each emulated for one GPU on the meta device."""
