"""Limits far above real use. Beyond them normc refuses at once, rather than run out of memory."""

from normc_ir.core.errors import GraphError

MAX_RANK = 32
MAX_NODES = 200_000
MAX_CONSTANT_ELEMENTS = 2**24  # in one constant; pass a larger array as an input
MAX_TEXT = 2**29  # characters


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise GraphError(f"a graph may have at most {MAX_NODES:,} nodes, got more")


def check_constant_size(count: int) -> None:
    if count > MAX_CONSTANT_ELEMENTS:
        raise GraphError(
            f"a constant may have at most {MAX_CONSTANT_ELEMENTS:,} elements, got {count:,}; "
            "make it an input"
        )
