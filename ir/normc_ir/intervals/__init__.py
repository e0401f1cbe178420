"""Interval arithmetic that rounds outward, and each op's rule in it."""
