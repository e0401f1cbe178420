"""Find room for each large value of a block.

A value overwrites an operand that dies with it, and the output's block serves as scratch until the
output itself is due.
"""

from collections.abc import Set

import attrs

from normc_codegen.schedule.axes import Axes
from normc_codegen.schedule.plan import Pass
from normc_codegen.schedule.storage import (
    View,
)
from normc_codegen.schedule.values import (
    Center,
    Moments,
    Reduction,
    Value,
    applies,
)
from normc_ir import ops
from normc_ir.core.types import DType
from normc_ir.ops.composites import correct


@attrs.define(eq=False)
class Buffer:
    """A block-sized array: part of an output if `view` is set, otherwise scratch."""

    space: Axes
    view: View | None = None
    values: list[Value] = attrs.Factory(list)


def holder(value: Value) -> Value:
    """Taking moments leaves the data less its pivot, so they own the buffer that `Center` reads."""
    return value.inputs[1] if isinstance(value, Center) else value


def _reads(value: Value) -> list[Value]:
    if value.inputs and isinstance(value.inputs[-1], Moments):
        return []
    return [holder(operand) for operand in value.inputs]


def _fills_buffer(value: Value, spaces: list[Axes]) -> bool:
    if isinstance(value, Moments):
        return value.space in spaces
    is_computed = bool(value.inputs) and not isinstance(value, Reduction | Center)
    return is_computed and not value.is_bool and value.axes in spaces


def may_be_its_operand(value: Value) -> bool:
    """Whether it is mostly its first operand's very array, since nothing need be subtracted."""
    return isinstance(value, Moments) or applies(value, correct)


def assign_buffers(pass_: Pass, order: list[Value], direct: Set[DType]) -> dict[Value, Buffer]:
    """Each large value's buffer, if the values are computed in this order.

    An output can be one if its type is among `direct`.
    """
    shaped = {view.axes for view in pass_.loads} | {write.view.axes for write in pass_.stores}
    spaces = [space for space in pass_.spaces if space and space in shaped]
    time = {value: index for index, value in enumerate(order)}
    last_read = dict(time)
    for value in order:
        last_read.update(dict.fromkeys(_reads(value), time[value]))
    last_read.update((holder(write.value), len(time)) for write in pass_.stores)
    outlived = dict(last_read)  # with the reads of values that may be the same array
    for value in filter(may_be_its_operand, reversed(order)):
        operand = holder(value.inputs[0])
        if last_read[operand] > time[value] or outlived[operand] > last_read[operand]:
            outlived[operand] = max(outlived[operand], outlived[value])
    last_read = outlived

    chains: list[Buffer] = []  # values that follow one another in place
    chain_of: dict[Value, Buffer] = {}
    for value in order:
        if _fills_buffer(value, spaces):
            dying = [x for x in _reads(value) if x in chain_of and last_read[x] == time[value]]
            if applies(value, ops.sign):  # in place, NumPy's loop for it is ten times slower
                dying = []
            if not dying:
                chains.append(Buffer(value.space))
            chain_of[value] = chain_of[dying[0]] if dying else chains[-1]
            chain_of[value].values.append(value)
    for write in pass_.stores:
        chain = chain_of.get(holder(write.value))
        fits = write.view.storage.type.dtype in direct
        if fits and chain and chain.view is None and chain.space == write.view.axes:
            chain.view = write.view

    outputs = [chain for chain in chains if chain.view]
    due = {chain: time[chain.values[0]] for chain in outputs}
    busy_until = dict.fromkeys(outputs, -1)
    for chain in chains:
        if chain.view is None:
            start, end = time[chain.values[0]], last_read[chain.values[-1]]
            free = (
                buffer
                for buffer, until in busy_until.items()
                if buffer.space == chain.space and until < start and end < due.get(buffer, end + 1)
            )
            buffer = next(free, chain)
            busy_until[buffer] = end
            chain_of.update(dict.fromkeys(chain.values, buffer))
    return chain_of
