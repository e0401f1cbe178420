"""Sizes, types, nodes and graphs, and the checks on a call's arguments."""
