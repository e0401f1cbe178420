"""From a graph to typed passes over blocks. Nothing here knows a target's syntax."""
