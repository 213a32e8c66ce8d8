"""Follows the advice of each kind of finding, and measures what that gains."""
