"""Matrix products in derivatives. Emitted files hold a copy of this code."""

import numpy as np

from normc_ir.core.types import Array


def absorb_zeros(product: Array, a: Array, b: Array) -> Array:
    """`product`, which is `a @ b`, with zero for each term that is zero times NaN or infinity."""
    if not np.isnan(product).any():
        return product
    finite_a, finite_b = np.isfinite(a), np.isfinite(b)
    meetings = (1.0 * ~finite_a) @ (b != 0) + (a != 0) @ (1.0 * ~finite_b)
    rest = np.where(finite_a, a, 0).astype(float) @ np.where(finite_b, b, 0).astype(float)
    return np.where(np.isnan(product) & (meetings == 0), rest, product)
