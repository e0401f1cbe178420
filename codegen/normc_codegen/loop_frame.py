"""The text of one loop function as it is written: its lines, indices and scratch arrays."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from normc_codegen.runtime.vectors import WIDEST
from normc_codegen.schedule.axes import Axes, Axis, among, is_at_most, union, volume
from normc_codegen.schedule.plan import Pass, Value, View
from normc_codegen.sweeps import Nest
from normc_codegen.targets.numpy.entry import Context, Parameters
from normc_codegen.targets.numpy.source import (
    Expression,
    Namespace,
    call,
    indent,
    number,
    tuple_of,
    wrapped,
)
from normc_ir.core.sizes import factor_of


class Tile(NamedTuple):
    """A few rows that go through each stage together. The fields after `axis` are variables."""

    axis: Axis
    height: str
    first: str
    rows: str  # fewer than `height` in the last tile
    row: str  # the index within it


def literal(value: float) -> Expression:
    return Expression(str(value)) if isinstance(value, bool) else call("real", number(value))


class Frame:
    def __init__(self, context: Context, step: Pass, fused: set[Value]) -> None:
        self.fused = fused
        self.context, self.step, self.nest = context, step, Nest(step, context.schedule.work)
        self.scope = context.local_scope()
        self.parameters = Parameters(step, self.scope)
        self.totals = {w.value: self.scope.claim(w.view.storage.name) for w in step.accumulations}
        self.index = {a: self.scope.claim_index(i) for i, a in enumerate(union(*step.spaces))}
        self._letters = dict(self.index)
        self.tile: Tile | None = None
        self.joined = False  # whether the current sweep takes the nest's run as one axis
        self.lane = ""  # the index that stands for a vector, inside a loop over one
        self.has_short_vector = False  # whether that loop may end in one
        self.setup: list[str] = []
        self.lines: list[str] = []
        self._depth = 0
        self._lengths: dict[Axis, str] = {}
        self._slots: dict[tuple[Value, str], tuple[str, Axes]] = {}
        self._locals = Namespace()
        self._ever_local: set[str] = set()

    def line(self, text: str) -> None:
        self.lines += indent([text], self._depth)

    def call(self, head: str, *arguments: str) -> None:
        self.lines += indent(wrapped(head, arguments, depth=self._depth + 1), self._depth)

    @contextmanager
    def block(self, *headers: str) -> Iterator[None]:
        for header in headers:
            self.line(header)
            self._depth += 1
        yield
        self._depth -= len(headers)

    def forget_locals(self) -> None:
        self._locals = Namespace()

    def local(self, hint: str) -> str:
        """A name for one sweep. The next sweep may use it again."""
        while (
            name := self._locals.claim(hint)
        ) in self.scope.taken and name not in self._ever_local:
            pass
        self._ever_local.add(name)
        self.scope.taken.add(name)
        return name

    def length(self, *axes: Axis) -> str:
        size = volume(axes)
        if isinstance(size, int) and not set(axes) & set(self.step.cut):
            return str(size)
        return " * ".join(map(self._length_at_run_time, axes))

    def count(self, axes: Axes) -> str:
        """As `length`, for use as a number rather than as the end of a loop."""
        return str(volume(axes)) if is_at_most(volume(axes), 2**62) else self.length(*axes)

    def _length_at_run_time(self, axis: Axis) -> str:
        if axis not in self._lengths:
            view, array = next(
                (v, name) for v, name in self.parameters.arrays.items() if axis in v.axes
            )
            self._lengths[axis] = self.scope.claim(f"{self._letters[axis]}_count")
            self.setup.insert(0, f"{self._lengths[axis]} = {array}.shape[{view.axes.index(axis)}]")
        return self._lengths[axis]

    def use_tiles(self, axis: Axis, height: str) -> None:
        self.tile = Tile(axis, *map(self.scope.claim, ("tile", "first", "rows", "t")))
        self.index[axis] = f"{self.tile.first} + {self.tile.row}"
        self.setup.append(f"{self.tile.height} = {height}")

    def is_tiled(self, axis: Axis) -> bool:
        return self.tile is not None and axis is self.tile.axis

    def unbound(self, axes: Axes) -> Axes:
        """Those of `axes` that the outer loops leave to a sweep."""
        return tuple(axis for axis in axes if self.is_tiled(axis) or axis not in self.nest.outer)

    def _variable(self, axis: Axis) -> str:
        return self.tile.row if self.tile and axis is self.tile.axis else self.index[axis]

    def _span(self, *axes: Axis) -> str:
        tile = self.tile
        return tile.rows if tile and axes == (tile.axis,) else self.length(*axes)

    def loop(self, axis: Axis) -> str:
        return f"for {self._variable(axis)} in range({self._span(axis)}):"

    @contextmanager
    def innermost(self, axes: Axes, span: str = "") -> Iterator[None]:
        """The loop over `axes` as one, a vector at a time."""
        is_even = factor_of(volume(axes)) % WIDEST == 0 and not among(axes, self.step.cut)
        self.lane, self.has_short_vector = self._variable(axes[-1]), not is_even
        with self.block(f"for {self.lane} in lanes({span or self._span(*axes)}):"):
            yield
        self.lane, self.has_short_vector = "", False

    @contextmanager
    def elementwise(self, axes: Axes) -> Iterator[None]:
        """Loops over each element of a scratch array."""
        axes = self.unbound(axes)
        with (
            self.block(*map(self.loop, axes[:-1])),
            self.innermost(axes[-1:]) if axes else nullcontext(),
        ):
            yield

    def loops(self, axes: Axes) -> list[str]:
        return list(map(self.loop, self.unbound(axes)))

    def is_streamed(self, view: View) -> bool:
        """Whether the loops run through it once, from end to end."""
        return view.layout == view.axes and view.axes in self.step.spaces

    @property
    def row_ahead(self) -> str:
        return f"{self.index[self.nest.outer[-1]]} + {self.tile.height if self.tile else 1}"

    def indices(self, axes: Axes, instead: dict[Axis, str] | None = None) -> list[str]:
        others = dict(instead or {})
        if self.joined:  # the last index runs on through the contiguous axis before it
            others[self.nest.run[0]] = "0"
        return [others.get(axis) or self.index[axis] for axis in axes]

    def element(self, array: str, axes: Axes, instead: dict[Axis, str] | None = None) -> str:
        return f"{array}[{', '.join(self.indices(axes, instead)) or '()'}]"

    def slot(self, value: Value, role: str, axes: Axes, dtype: str = "real") -> str:
        """The element of a scratch array, made on first use; a variable if it has no axes."""
        tile = self.tile
        if (value, role) not in self._slots:
            name, axes = self.scope.claim(role), self.unbound(axes)
            self._slots[value, role] = name, axes
            sizes = [tile.height if tile and a is tile.axis else self.length(a) for a in axes]
            zero = "False" if value.is_bool else f"{dtype}(0)"
            self.setup.append(
                f"{name} = scratch({tuple_of(sizes)}, {zero})" if axes else f"{name} = {zero}"
            )
        name, axes = self._slots[value, role]
        within = {tile.axis: tile.row} if tile else {}
        return self.element(name, axes, within) if axes else name
