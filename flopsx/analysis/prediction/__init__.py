"""Predicts how long a step would take on a device, and whether it would fit into memory."""
