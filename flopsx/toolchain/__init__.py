"""Builds the C++ extension. Uses only the standard library, because setup.py imports it too."""
