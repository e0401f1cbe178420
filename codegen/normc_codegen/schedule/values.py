"""The values of a schedule. Each varies over named axes, and ops broadcast by those names."""

from __future__ import annotations

import enum

import attrs
import numpy as np

from normc_codegen.schedule.axes import Axes, union
from normc_codegen.schedule.storage import Role, View
from normc_ir import ops
from normc_ir.core.node import Op
from normc_ir.core.sizes import Dim
from normc_ir.core.types import DType

PRODUCTS = ops.multiply, ops.multiply_or_zero
QUOTIENTS = ops.divide, ops.divide_or_zero

# Two ops that only a schedule has. `ldexp` is x * 2 ** n, for a whole n.
isfinite = attrs.evolve(ops.abs_, name="isfinite", evaluate=np.isfinite)
ldexp = attrs.evolve(
    ops.multiply, name="ldexp", symbol=None, evaluate=lambda x, n: np.ldexp(x, int(n))
)


class Merge(enum.Enum):
    """How a reduction takes in each term. The value is its result for no terms."""

    sum = 0.0
    max = float("-inf")
    min = float("inf")


class Moment(enum.Enum):
    """The statistics that `variance.py` defines. The mean is the pivot plus the drift."""

    pivot = enum.auto()
    drift = enum.auto()
    variance = enum.auto()


@attrs.frozen(eq=False)
class Value:
    """`dtype` is the narrowest type known to hold it, and f64 stands for any real number.

    A kernel computes every float in its schedule's `work` type.
    """

    inputs: tuple[Value, ...]
    axes: Axes
    dtype: DType

    @property
    def is_bool(self) -> bool:
        return not self.dtype.is_float

    @property
    def space(self) -> Axes:
        """The axes that computing it runs over."""
        return self.axes


@attrs.frozen(eq=False)
class Load(Value):
    view: View


@attrs.frozen(eq=False)
class Literal(Value):
    number: float


@attrs.frozen(eq=False)
class Count(Value):
    """A symbolic size, as a number."""

    dim: Dim


@attrs.frozen(eq=False)
class Apply(Value):
    """An elementwise op of the graph IR, or one of those above."""

    op: Op
    may_fuse: bool = True  # with a product among its operands, which is then never rounded


@attrs.frozen(eq=False)
class Indicator(Value):
    """A bool as 0 or 1."""


@attrs.frozen(eq=False)
class Round(Value):
    """An explicit cast to `dtype`."""


@attrs.frozen(eq=False)
class Reduction(Value):
    over: Axes

    @property
    def space(self) -> Axes:
        return union(self.axes, self.over)


@attrs.frozen(eq=False)
class Total(Reduction):
    """Of its input, or, for a sum, of the product of its two inputs."""

    merge: Merge
    absorbs: bool = False  # whether that product is a `multiply_or_zero`


@attrs.frozen(eq=False)
class Moments(Reduction):
    """The accurate statistics of its input, which `Statistic` and `Center` read."""


@attrs.frozen(eq=False)
class Statistic(Value):
    moment: Moment


@attrs.frozen(eq=False)
class Center(Value):
    """Its first input less the pivot. The second is that input's `Moments`."""


@attrs.frozen(eq=False)
class Matmul(Value):
    """Of two loads, in a pass of its own. Their views have axes of their own."""

    absorbs: bool = False


def applies(value: Value, *ops: Op) -> bool:
    return isinstance(value, Apply) and value.op in ops


def number_of(value: Value) -> float | None:
    return value.number if isinstance(value, Literal) else None


def is_sum(value: Value) -> bool:
    return isinstance(value, Total) and value.merge is Merge.sum


def factors_summed(total: Value) -> tuple[Value, ...]:
    """The one or two factors of each of its terms."""
    first = total.inputs[0]
    is_product = applies(first, *PRODUCTS)
    return first.inputs if is_product and not total.inputs[1:] else total.inputs


def reads_temporary(value: Value) -> bool:
    return isinstance(value, Load) and value.view.storage.role is Role.TEMPORARY


def op_name(value: Value) -> str:
    match value:
        case Apply(op=named) | Total(merge=named) | Statistic(moment=named):
            return str(named.name)
    return type(value).__name__.lower()
