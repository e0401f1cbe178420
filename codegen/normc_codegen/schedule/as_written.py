"""The products and quotients that must be computed just as the program has them.

Any other is regrouped, and a quotient may become a product with a reciprocal. That moves a last
bit, which is harmless except here.
"""

from collections.abc import Collection, Sequence

from normc_codegen.schedule.placement import Placed
from normc_ir import ops
from normc_ir.core.node import Family
from normc_ir.passes.patterns import is_widening, literal

_PRODUCTS = ops.multiply, ops.divide, ops.negative, ops.square
_ARITHMETIC = *_PRODUCTS, ops.add, ops.subtract


def _keeps_exact_results(placed: Placed) -> bool:
    node = placed.node
    return node.op in _ARITHMETIC or node.op.exact or is_widening(node)


def _is_a_step(placed: Placed) -> bool:
    """Whether a last bit of its operand can change it by far more."""
    node = placed.node
    if node.op is ops.cast:
        return not is_widening(node)
    return node.op is ops.sign or (node.op.family is Family.ELEMENTWISE and not node.dtype.is_float)


def true_divisions(order: Sequence[Placed]) -> set[Placed]:
    """Those by a maximum or a range, which must reach 1, and those that feed a step."""
    extremes, decisive = set[Placed](), set[Placed]()
    for placed in order:
        if placed.node.op in (ops.max_, ops.min_) or (
            _keeps_exact_results(placed) and not extremes.isdisjoint(placed.inputs)
        ):
            extremes.add(placed)
    signed = set[Placed]()  # of which only the sign counts, and no regrouping changes that
    for placed in reversed(order):
        op, inputs = placed.node.op, placed.inputs
        if _is_a_step(placed):
            is_sign = op is ops.sign or any(literal(x.node) == 0 for x in inputs)
            (signed if is_sign else decisive).update(inputs)
        elif _keeps_exact_results(placed):
            if placed in decisive or (placed in signed and op in (ops.add, ops.subtract)):
                decisive.update(inputs)
            elif placed in signed:
                signed.update(inputs)
    divisions = (x for x in order if x.node.op is ops.divide and not x.reloaded)
    return {x for x in divisions if x in decisive or x.inputs[1] in extremes}


def cancelling_products(order: Sequence[Placed], sites: Collection[Placed]) -> set[Placed]:
    """Those that meet at a site of cancellation: equal ones must stay equal."""
    feeds, products = set(sites), set[Placed]()
    for placed in reversed(order):
        if placed in feeds and _keeps_exact_results(placed):
            feeds.update(placed.inputs)
            if placed.node.op in _PRODUCTS and not placed.reloaded:
                products.add(placed)
    return products
