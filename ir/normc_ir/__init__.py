"""The graph IR of normc: types, ops, text form, interpreter and transforms."""

from normc_ir.ops import composites
from normc_ir.text import drawing, parser

# Importing these modules fills the registries of ops and of a graph's forms.
__all__ = ["composites", "drawing", "parser"]
