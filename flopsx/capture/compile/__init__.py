"""Support for torch.compile: compile time, and the modules inside compiled graphs."""
