"""The type of an op's result, given its inputs' types and its parameters."""

from collections.abc import Callable

from normc_ir.core.errors import AxisError, DTypeError, ShapeError
from normc_ir.core.sizes import Shape
from normc_ir.core.types import DType, TensorType, bool_

Rule = Callable[..., TensorType]


def _listed(types: tuple[TensorType, ...]) -> str:
    return " and ".join(map(str, types))


def elementwise(name: str, takes: str, gives_bool: bool) -> Rule:
    """`takes` has a letter per input: f for float, b for bool, a for any. Non-b inputs agree."""

    def infer(*types: TensorType, dtype: DType | None = None) -> TensorType:
        if any(type.shape != types[0].shape for type in types):
            raise ShapeError(f"{name}: inputs must have one shape, got {_listed(types)}")
        kinds = list(zip(takes, types, strict=True))
        for kind, type in kinds:
            if kind != "a" and type.dtype.is_float != (kind == "f"):
                raise DTypeError(
                    f"{name}: expected a {'float' if kind == 'f' else 'bool'} input, got {type}"
                )
        if len({type.dtype for kind, type in kinds if kind != "b"}) > 1:
            raise DTypeError(f"{name}: inputs must have one dtype, got {_listed(types)}")
        return TensorType(bool_ if gives_bool else dtype or types[-1].dtype, types[0].shape)

    return infer


def retype(x: TensorType, dtype: DType) -> TensorType:
    if not (x.dtype.is_float and dtype.is_float):
        raise DTypeError(f"retype: both types must be floats, got {x} and {dtype}")
    return TensorType(dtype, x.shape)


def reduction(name: str) -> Rule:
    """Reductions keep each reduced axis, with size 1."""

    def infer(x: TensorType, axes: tuple[int, ...]) -> TensorType:
        if not x.dtype.is_float:
            raise DTypeError(f"{name}: expected a float input, got {x}")
        if list(axes) != sorted(set(axes)) or not all(0 <= axis < len(x.shape) for axis in axes):
            raise AxisError(f"{name}: axes must be increasing axes of {x}, got {list(axes)}")
        return x.dtype[[1 if axis in axes else dim for axis, dim in enumerate(x.shape)]]

    return infer


def reshape(x: TensorType, shape: Shape) -> TensorType:
    if shape.size != x.shape.size:
        raise ShapeError(f"reshape: shape {x.shape} and shape {shape} differ in size")
    return TensorType(x.dtype, shape)


def transpose(x: TensorType, axes: tuple[int, ...]) -> TensorType:
    if sorted(axes) != list(range(len(x.shape))):
        raise ShapeError(f"transpose: axes must reorder those of shape {x.shape}, got {list(axes)}")
    return x.dtype[[x.shape[axis] for axis in axes]]


def broadcast(x: TensorType, shape: Shape) -> TensorType:
    if len(shape) != len(x.shape) or any(
        old not in (1, new) for old, new in zip(x.shape, shape, strict=True)
    ):
        raise ShapeError(f"broadcast: shape {x.shape} does not broadcast to shape {shape}")
    return TensorType(x.dtype, shape)


def matmul(a: TensorType, b: TensorType) -> TensorType:
    if a.dtype != b.dtype or not a.dtype.is_float:
        raise DTypeError(f"matmul: inputs must have one float dtype, got {a} and {b}")
    if min(len(a.shape), len(b.shape)) < 2 or (*a.shape[:-2], a.shape[-1]) != b.shape[:-1]:
        raise ShapeError(f"matmul: shapes must be [..., M, K] and [..., K, N], got {a} and {b}")
    return a.dtype[(*a.shape[:-1], b.shape[-1])]
