"""The rows and columns of a report's table, independent of any output format."""
