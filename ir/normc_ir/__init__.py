"""The graph IR of normc: types, ops, text form, interpreter and transforms."""

from normc_ir import composites, ops

# Importing these modules fills the op registry, which every other module reads.
__all__ = ["composites", "ops"]
