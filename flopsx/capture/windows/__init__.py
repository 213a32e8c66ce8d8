"""Snapshots of the running totals, and the windows and live figures made from them."""
