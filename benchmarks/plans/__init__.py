"""Compares predictions with measurements from real GPUs, and fits the cards' traits."""
