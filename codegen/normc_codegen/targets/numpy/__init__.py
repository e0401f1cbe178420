"""From passes to a standalone NumPy file."""
