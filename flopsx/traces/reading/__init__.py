"""Decodes a trace into compact columns of events."""
