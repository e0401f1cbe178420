"""From loops to machine code through LLVM, with the threads and the entry from Python."""
