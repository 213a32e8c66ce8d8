"""Findings: each module looks for one kind of cause, and `ranking` orders the results."""
