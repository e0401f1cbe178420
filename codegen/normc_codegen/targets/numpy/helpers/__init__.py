"""Ordinary code, of which an emitted file holds a copy of what it uses."""
