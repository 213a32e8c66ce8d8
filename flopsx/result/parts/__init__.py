"""The parts that only some profiles have."""
