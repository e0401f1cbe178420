"""From a graph to source code: one scheduler, and one emitter per target."""
