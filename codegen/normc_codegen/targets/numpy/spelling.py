"""Spell broadcasts and sums in the ways that are quickest for their shapes.

An array has just the axes of its value. Axes are counted from the end, so that the same text also
serves a lone row that comes without its leading axis.
"""

from collections.abc import Sequence

from normc_codegen import machine
from normc_codegen.schedule.axes import Axes, among, is_at_most, volume, without
from normc_codegen.targets.numpy.source import Expression, call, operator


def expand(operand: Expression, axes: Axes, space: Axes) -> Expression:
    """Index an operand so that it broadcasts against `space`."""
    index = (
        [":" if axis in axes else "None" for axis in space[space.index(axes[0]) :]] if axes else []
    )
    if "None" not in index:
        return operand
    if index == [":", "None"]:
        return call("column", operand)
    return Expression(f"{operand.atom}[{', '.join(['...', *index[index.index('None') :]])}]")


def _along_rows(x: Expression, weights: Expression | None, axes: Axes) -> Expression:
    operands = [x, weights] if weights else [x]
    if (
        axes[1:]
        and not is_at_most(volume(axes), machine.RUN)
        and not is_at_most(axes[-1].size, 255)
    ):  # whole runs
        return _along_rows(call("row_sum", *operands), None, axes[:-1])
    return call("row_sum", *(call("flat", a, str(len(axes))) if axes[1:] else a for a in operands))


def trailing_run(space: Axes, axes: Axes) -> Axes:
    """The run of `axes` that `space` ends in."""
    kept = without(space, axes)
    return space[space.index(kept[-1]) + 1 :] if kept else space


def spell_sum(operands: Sequence[tuple[Expression, Axes]], axes: Axes) -> Expression:
    """The sum over `axes` of one operand, or of its product with a second that is no larger."""
    (x, space), (weights, weight_axes) = operands[0], operands[1] if operands[1:] else (None, ())
    trailing = trailing_run(space, axes)
    if trailing != axes and is_at_most(volume(trailing), machine.TINY_ROW):
        trailing = ()
    if weights and not (trailing and weight_axes[-len(trailing) :] == trailing):
        last = space.index(weight_axes[-1])
        if space[last] in axes and not trailing and last < len(space) - 1:
            weights = expand(weights, weight_axes, space[: last + 1])
            x = call("column_sum", x, str(last - len(space)), weights)
            space = without(space, weight_axes[-1:])
        else:
            x = operator("*", x, expand(weights, weight_axes, space))
        weights = None
    if trailing:
        weights = weights and expand(weights, weight_axes, space)
        x = _along_rows(x, weights, trailing)
        space = without(space, trailing)
    for axis in among(space, axes):
        if axis is space[-1]:
            x = _along_rows(x, None, (axis,))
        else:
            x = call("column_sum", x, str(space.index(axis) - len(space)))
        space = without(space, [axis])
    return x


def broadcasting(
    ufunc: str, symbol: str, x: str, other: str, out: str, axes: Axes, space: Axes
) -> str:
    """The statement `out = ufunc(x, other)`, where `other` varies over `axes` only."""
    for position in range(len(space) - 1):
        trailing = space[position + 1 :]
        if space[position] not in axes and trailing[0] in axes:
            runs = trailing[-1:] if trailing[-1] not in axes else among(trailing, axes)
            if (
                is_at_most(volume(trailing), machine.RUN)
                and is_at_most(volume(runs), machine.TILED_BROADCAST)
                and not is_at_most(space[position].size, 63)
            ):
                axis = [f"axis={position - len(space)}"] if trailing[1:] else []
                return call("tiled", ufunc, x, other, out, *axis).text
    if x == out:
        return f"{out} {symbol}= {other}"
    return call(ufunc, x, other, f"out={out}").text
