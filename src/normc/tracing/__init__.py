"""Record a NumPy function as a graph."""
