"""The table of accelerator cards, and the hardware figures that a user gives."""
