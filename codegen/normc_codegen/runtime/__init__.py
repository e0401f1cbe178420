"""Helpers that are copied into emitted files. They use no other part of normc."""
