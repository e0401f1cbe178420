"""The dtypes that a program sees, which are NumPy's own, and how a graph holds each.

A graph has no integers. It holds them as float64, and the tensor remembers what they were.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from normc.tracing.operands import operand_array
from normc.tracing.tensor import Tensor, recording
from normc_ir import ops
from normc_ir.core.errors import ArgumentError, DTypeError
from normc_ir.core.graph import walk
from normc_ir.core.node import Node, constant
from normc_ir.core.sizes import Size
from normc_ir.core.types import Array, DType, as_dtype, bool_, f32, f64, promote

NumpyType = np.dtype[Any]
_EXACT_INTEGERS = 2**53  # float64 has every integer below this


def is_integer(dtype: NumpyType) -> bool:
    return dtype.kind in "iu"


def held_as(dtype: NumpyType) -> DType:
    return f64 if is_integer(dtype) else as_dtype(dtype)


def computed_as(dtype: NumpyType) -> DType:
    """Arithmetic that gives bools is done on 0 and 1, and `typed` asks whether it gave 0."""
    return f32 if dtype.kind == "b" else held_as(dtype)


def _one_like(value: Any, label: str) -> Any:
    if isinstance(value, Tensor):
        one = value.dtype.type(1)
        return one.item() if value.weak else one
    if isinstance(value, Size):
        return 1
    if type(value) in (bool, int, float):
        return type(value)(1)
    return operand_array(value, label).dtype.type(1)


def result_type(function: Callable[..., Any], *operands: Any, **options: Any) -> NumpyType:
    """Ask NumPy itself, so that a trace has the installed version's rules."""
    name = function.__name__
    ones = [_one_like(x, f"{name}: argument {i + 1}") for i, x in enumerate(operands)]
    try:
        return np.asarray(function(*ones, **options)).dtype
    except TypeError as error:
        raise DTypeError(f"{name}: {error}") from None


def converted(node: Node, dtype: DType) -> Node:
    """The same numbers in another type. A lone number stays a constant, which rules can see."""
    if dtype == bool_ != node.dtype:
        return ops.cast(node, dtype=bool_)
    if node.op is ops.constant and not node.shape:
        return constant(node.params["value"], dtype)
    return node.retyped(dtype)


def typed(node: Node, dtype: NumpyType) -> Tensor:
    tensor = Tensor(converted(node, held_as(dtype)) if node.dtype != held_as(dtype) else node)
    tensor.integer_dtype = dtype if is_integer(dtype) else None
    return tensor


def _rounded_number(node: Node) -> Node:
    with np.errstate(over="ignore"):
        return constant(node.params["value"].astype(node.dtype.dtype), node.dtype)


def rounded(node: Node) -> Node:
    """The value as an array of its type holds it. Only a cast from another type rounds."""
    sources = walk([node], stop=lambda x: not _passes_on(x))
    leaves = (x for x in sources if not _passes_on(x))
    if node.dtype in (bool_, f64) or all(map(_is_stored, leaves)):
        return node
    wider = f64 if node.dtype == f32 else promote(node.dtype, f32)
    return ops.cast(ops.retype(node, dtype=wider), dtype=node.dtype)


def _passes_on(node: Node) -> bool:
    """Whether each element is one of its inputs' elements, but for the sign."""
    return node.op.exact and bool(node.inputs) and node.dtype.is_float and node.op is not ops.retype


def _is_stored(node: Node) -> bool:
    if node.op is ops.constant and not node.shape:
        return bool(_rounded_number(node).params["value"] == node.params["value"])
    if node.op is ops.cast and node.dtype.holds(source := node.inputs[0].dtype):
        return not source.is_float or node.inputs[0].op is ops.input_
    return node.op in (ops.input_, ops.constant, ops.cast) or not node.dtype.is_float


def with_rounded_numbers(root: Node) -> Node:
    """Python numbers keep their float64 value in a graph, but NumPy compares them rounded.

    That holds too for those that reach the comparison through `where`, `clip` and the like.
    """

    def is_transparent(node: Node) -> bool:
        return _passes_on(node) or (node.op is ops.cast and node.dtype.holds(node.inputs[0].dtype))

    new: dict[Node, Node] = {}
    for node in walk([root], stop=lambda node: not is_transparent(node)):
        if is_transparent(node):
            new[node] = node.with_inputs(tuple(new[x] for x in node.inputs))
        else:
            is_inexact = node.op is ops.constant and not _is_stored(node)
            new[node] = _rounded_number(node) if is_inexact else node
    return new[root]


def need_exact_integers(name: str, *operands: Any) -> None:
    """Integers are about to be subtracted or compared, which shows what float64 lost of them."""
    for position, value in enumerate(operands):
        if isinstance(value, np.ndarray):
            as_reals(value, f"{name}: argument {position + 1}", must_be_exact=True)
    if current := recording.get():
        current.needs_exact_integers = True


def as_reals(array: Array, label: str, must_be_exact: bool) -> Array:
    """An argument as a graph takes it."""
    if not is_integer(array.dtype):
        return array
    if must_be_exact and array.itemsize == 8 and array.size:
        largest = max(int(array.max()), int(array.min()), key=abs)
        if abs(largest) >= _EXACT_INTEGERS:
            raise ArgumentError(
                f"{label} must hold integers below 2**53 to be added or compared exactly, got "
                f"{largest}; subtract an offset first, or convert it with .astype(float)"
            )
    return array.astype(np.float64)
