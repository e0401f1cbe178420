"""Give a model's unknown sizes symbols, and find those that an op needs to be equal."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx

from normc.interop.onnx import integers
from normc.interop.onnx.names import DTYPE_OF
from normc.interop.onnx.norms import PER_CHANNEL
from normc.interop.onnx.reading import OnnxError
from normc.tracing.tensor import Tensor
from normc_codegen.names import Namespace
from normc_ir.core.sizes import Dim, Shape, Size, factor_of, product, quotient, symbols_of
from normc_ir.core.types import TensorType


def input_types(declared: Mapping[str, onnx.TypeProto]) -> dict[str, TensorType]:
    """Each distinct unknown size becomes a symbol."""
    scope, symbols = Namespace(), dict[str, str]()
    whole = {dim.dim_param for type in declared.values() for dim in type.tensor_type.shape.dim}

    def symbol(name: str) -> str:
        if not name or name not in symbols:
            symbols[name] = scope.claim(name if name and not name.startswith("unk__") else "N")
        return symbols[name]

    def size(dim: Any) -> int | str:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        factors = dim.dim_param.split("*")
        is_product = re.fullmatch(r"(\d+\*)?[A-Za-z]\w*(\*[A-Za-z]\w*)*", dim.dim_param)
        # A call can find one factor of a product, if other axes give the rest.
        if is_product and sum(not x.isdecimal() and x not in whole for x in factors) <= 1:
            whole.update(factors)
            return "*".join(x if x.isdecimal() else symbol(x) for x in factors)
        return symbol(dim.dim_param)

    types = {}
    for name, type in declared.items():
        tensor = type.tensor_type
        if tensor.elem_type not in DTYPE_OF or not tensor.HasField("shape"):
            raise OnnxError(
                f"input {name!r} must be a float or bool tensor of known rank, got "
                f"{onnx.helper.printable_type(type)}"
            )
        types[name] = DTYPE_OF[tensor.elem_type][[size(dim) for dim in tensor.shape.dim]]
    return types


def _broadcast_pairs(*shapes: Sequence[Dim]) -> Iterator[tuple[Dim, Dim]]:
    for first, second in itertools.combinations(shapes, 2):
        yield from (pair for pair in zip(first[::-1], second[::-1], strict=False) if 1 not in pair)


def _equal_pairs(op_type: str, inputs: Sequence[Any], axes: Any) -> Iterator[tuple[Dim, Dim]]:
    shapes = [Shape(x.shape) for x in inputs if x is not None]
    if op_type == "MatMul":
        yield shapes[0][-1], shapes[1][-2:][0]
        yield from _broadcast_pairs(shapes[0][:-2], shapes[1][:-2])
    elif op_type in PER_CHANNEL:
        yield from ((shapes[0][1], shape[0]) for shape in shapes[1:])
    elif op_type == "Expand":
        yield from _broadcast_pairs(shapes[0], Shape(integers.listed(inputs[1])))
    elif op_type == "Squeeze":
        given = next((x for x in inputs[1:] if x is not None), axes)
        yield from ((shapes[0][axis], 1) for axis in integers.listed(given))
    elif op_type == "Reshape":
        dims = integers.listed(inputs[1])
        if all(factor_of(dim) >= 0 for dim in dims):
            yield (
                shapes[0].size,
                product(n if factor_of(n) else shapes[0][i] for i, n in enumerate(dims)),
            )
    elif op_type not in ("CastLike", "Unsqueeze") and not op_type.startswith("Reduce"):
        yield from _broadcast_pairs(*(x.node.shape for x in inputs if isinstance(x, Tensor)))


def needed_size(op_type: str, inputs: Sequence[Any], axes: Any) -> tuple[str, Dim] | None:
    """A symbol, and the size that it must be for this op to take these inputs."""
    for pair in _equal_pairs(op_type, inputs, axes):
        for other, dim in pair, pair[::-1]:
            for symbol in symbols_of(dim):
                rest = quotient(dim, Size(1, (symbol,)))
                size = quotient(other, rest or 1)
                if size and symbol not in symbols_of(size):
                    return symbol, size
    return None


def with_size(type: TensorType, symbol: str, size: Dim) -> TensorType:
    def replaced(dim: Dim) -> Dim:
        factors = (size if name == symbol else Size(1, (name,)) for name in symbols_of(dim))
        return product([factor_of(dim), *factors])

    return type.dtype[list(map(replaced, type.shape))]
