"""The ops of the DSL. On arrays each is NumPy's own function; on tensors it adds to the graph."""
