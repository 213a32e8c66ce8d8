"""Notices that a process has stopped making progress, and finds out where it is."""
