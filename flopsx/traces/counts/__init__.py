"""Counts the ops of a trace by the cost rules of a live profile."""
