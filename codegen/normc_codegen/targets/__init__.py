"""What a schedule becomes: NumPy source, or machine code."""
