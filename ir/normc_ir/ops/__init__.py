"""The ops: primitives, and composites that are defined from them."""

from normc_ir.ops.primitives import *  # noqa: F403
