"""From graph to graph: simplification, derivatives, and what is learnt on the way."""

from normc_ir.passes.simplify import (
    fold_constants,
    merge_common_subexpressions,
    optimize,
    remove_dead_code,
)

__all__ = ["fold_constants", "merge_common_subexpressions", "optimize", "remove_dead_code"]
