"""A product with one vector is a weighted sum, and so gets the care that sums do."""

from normc_ir import ops
from normc_ir.core.graph import Graph, inherit_hints, rewrite
from normc_ir.core.node import Family, Node
from normc_ir.core.sizes import Shape
from normc_ir.passes.patterns import behind_views


def _weighted_sum(product: Node, matrix: Node, vector: Node, axis: int) -> Node:
    *batch, rows, columns = vector.shape
    multiply = ops.multiply_or_zero if product.op in ops.ABSORBING else ops.multiply
    weights = vector.reshaped(Shape([*batch, columns, rows])).spread(matrix.shape)
    return inherit_hints(ops.sum_(multiply(matrix, weights), axes=(axis,)), product)


def with_sums_for_vector_products(graph: Graph) -> Graph:
    """BLAS is quicker for a row times a matrix of weights, so that needs a matrix of data."""
    users = (x for x in graph.nodes if x.op.family not in (Family.MATMUL, Family.VIEW))
    data = {behind_views(x) for user in users if user.op is not ops.cast for x in user.inputs}

    def rule(node: Node) -> Node:
        if node.op.family is not Family.MATMUL:
            return node
        (a, b), rank = node.inputs, len(node.shape)
        if node.shape[-1] == 1:
            return _weighted_sum(node, a, b, rank - 1)
        if node.shape[-2] == 1 and behind_views(b) in data:
            return _weighted_sum(node, b, a, rank - 2)
        return node

    return rewrite(graph, rule)
