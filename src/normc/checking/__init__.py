"""Compare a kernel with the interpreter, and time it."""
