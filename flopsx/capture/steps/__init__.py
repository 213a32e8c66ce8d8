"""The step clock, and the figures that it gives."""
