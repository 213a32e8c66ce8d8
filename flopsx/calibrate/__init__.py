"""Measures the peaks and the achievable rates of this machine's device."""
