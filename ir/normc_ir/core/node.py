"""The one node class, and the record that describes an op."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, TypeAlias

import attrs
import numpy as np

from normc_ir.core.errors import GraphError
from normc_ir.core.limits import check_constant_size
from normc_ir.core.sizes import Shape
from normc_ir.core.types import DType, TensorType, as_dtype, bool_

# Maps an input's tangent to its share of the result's: (tangent, node, *node.inputs).
Partial: TypeAlias = Callable[..., "Node"]


class Family(enum.Enum):
    """How an op moves data, which decides how it is scheduled."""

    LEAF = enum.auto()
    ELEMENTWISE = enum.auto()
    REDUCTION = enum.auto()
    VIEW = enum.auto()
    MATMUL = enum.auto()
    COMPOSITE = enum.auto()


@attrs.frozen(eq=False, repr=False)
class Op:
    """Everything that normc knows about one op."""

    name: str
    family: Family
    arity: int
    infer: Callable[..., TensorType]  # (*input types, **params); raises if they do not fit
    evaluate: Callable[..., Any] | None = None  # (*float64 or bool arrays, **params)
    params: tuple[str, ...] = ()
    symbol: str | None = None  # the Python operator, where there is one
    exact: bool = False  # adds no rounding error
    partials: tuple[Partial | None, ...] = ()  # one per input; None where no derivative flows
    transposes: tuple[Partial | None, ...] = ()  # the same for cotangents, for linear ops
    interval: Callable[..., Any] | None = None  # as `evaluate`, but on intervals
    body: Callable[..., Node] | None = None  # a definition from other ops: (*inputs, **params)

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *inputs: Node, **params: Any) -> Node:
        return Node(self, inputs, params)


OPS: dict[str, Op] = {}


def register(op: Op) -> Op:
    OPS[op.name] = op
    return op


def _read_only(params: Mapping[str, Any]) -> Mapping[str, Any]:
    return MappingProxyType(dict(params))


def _operator(name: str, reflected: bool = False) -> Callable[[Node, Node | float], Node]:
    def method(self: Node, other: Node | float) -> Node:
        operand = other if isinstance(other, Node) else self.full(other)
        return OPS[name](operand, self) if reflected else OPS[name](self, operand)

    return method


@attrs.frozen(eq=False, repr=False)
class Node:
    """One value of a graph. Building it runs its op's shape rule, so it is always well typed.

    Operators build further nodes, for the rules of ops. They neither broadcast nor promote.
    """

    op: Op
    inputs: tuple[Node, ...] = ()
    params: Mapping[str, Any] = attrs.field(factory=dict, converter=_read_only)
    name: str | None = None  # a hint, except on an input
    location: str | None = None  # a hint: the user's "file:line"
    type: TensorType = attrs.field(init=False)

    @type.default
    def _infer_type(self) -> TensorType:
        op = self.op
        if len(self.inputs) != op.arity:
            raise GraphError(f"{op} takes {op.arity} inputs, got {len(self.inputs)}")
        if self.params.keys() != set(op.params):
            raise GraphError(f"{op} takes parameters {list(op.params)}, got {list(self.params)}")
        return op.infer(*(node.type for node in self.inputs), **self.params)

    def __repr__(self) -> str:
        return f"<{self.name or self.op}: {self.type}>"

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    def with_inputs(self, inputs: tuple[Node, ...]) -> Node:
        return self if inputs == self.inputs else attrs.evolve(self, inputs=inputs)

    def reshaped(self, shape: Shape) -> Node:
        return self if shape == self.shape else OPS["reshape"](self, shape=shape)

    def spread(self, shape: Shape) -> Node:
        """Broadcast to `shape`, adding leading axes as NumPy does."""
        if shape == self.shape:
            return self
        padded = self.reshaped(Shape((1,) * (len(shape) - len(self.shape)) + self.shape))
        return padded if shape == padded.shape else OPS["broadcast"](padded, shape=shape)

    def retyped(self, dtype: DType) -> Node:
        """The same real numbers under another type, with no rounding."""
        if dtype == self.dtype:
            return self
        return OPS["cast" if dtype.holds(self.dtype) else "retype"](self, dtype=dtype)

    def full(self, value: float) -> Node:
        """A constant of this node's type."""
        return constant(value, self.dtype).spread(self.shape)

    def __neg__(self) -> Node:
        return OPS["negative"](self)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)


def placeholder(name: str, type: TensorType) -> Node:
    """An input of a graph."""
    return Node(OPS["input"], (), {"type": type}, name)


def constant(value: Any, dtype: DType | None = None) -> Node:
    """A copy of `value` as a node.

    A scalar keeps its float64 value whatever its type, so an eps of 1e-12 survives in float16.
    """
    check_constant_size(np.size(value))
    dtype = dtype or as_dtype(np.asarray(value).dtype)
    unrounded = np.ndim(value) == 0 and dtype != bool_
    with np.errstate(all="ignore"):
        array = np.array(value, np.float64 if unrounded else dtype.dtype, order="C")
        if dtype.is_float:
            array[np.isnan(array)] = np.nan  # one NaN, so that text can spell every constant
    array.flags.writeable = False
    return OPS["constant"](value=array, dtype=dtype)
