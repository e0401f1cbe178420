"""Kernels, and the functions that compile on first use."""
