"""Interprets a profile: its rates against the peaks, what limits its work, and what to fix."""
