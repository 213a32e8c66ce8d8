"""Observes a running program through the C++ extension."""
