"""The findings about ops."""
