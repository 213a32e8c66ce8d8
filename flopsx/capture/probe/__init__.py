"""The interface that every feature of capture implements, and the patching of methods."""
