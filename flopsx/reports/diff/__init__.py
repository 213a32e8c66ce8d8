"""The text report of the difference between two profiles."""
