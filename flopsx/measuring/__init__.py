"""`measure()`, which runs a model under a profiler and then restores its state."""
