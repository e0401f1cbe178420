"""The text of one loop function as it is written: its lines, indices and scratch arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from normc_codegen.axes import Axes, Axis, is_at_most, union, volume
from normc_codegen.entry import Context, Parameters
from normc_codegen.schedule import Pass, Value
from normc_codegen.source import Expression, Namespace, call, indent, number, tuple_of
from normc_codegen.sweeps import Nest

# LLVM unrolls a loop of such a literal length whole, and then vectorizes the loop around it, badly.
_UNROLLED = range(9, 64)


class Tile(NamedTuple):
    """A few rows that go through each stage together. The fields after `axis` are variables."""

    axis: Axis
    height: str
    first: str
    end: str


def literal(value: float) -> Expression:
    return Expression(str(value)) if isinstance(value, bool) else call("real", number(value))


class Frame:
    def __init__(self, context: Context, step: Pass) -> None:
        self.context, self.step, self.nest = context, step, Nest(step, context.schedule.work)
        self.scope = context.local_scope()
        self.parameters = Parameters(step, self.scope)
        self.totals = {w.value: self.scope.claim(w.view.storage.name) for w in step.accumulations}
        self.index = {
            a: self.scope.claim("ijkmnpq"[i % 7]) for i, a in enumerate(union(*step.spaces))
        }
        self.tile: Tile | None = None
        self.joined = False  # whether the current sweep takes the nest's run as one axis
        self.setup: list[str] = []
        self.lines: list[str] = []
        self._depth = 0
        self._lengths: dict[Axis, str] = {}
        self._slots: dict[tuple[Value, str], tuple[str, Axes]] = {}
        self._locals = Namespace()
        self._ever_local: set[str] = set()

    def line(self, text: str) -> None:
        self.lines += indent([text], self._depth)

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
        if isinstance(size, int) and size not in _UNROLLED and not set(axes) & set(self.step.cut):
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
            self._lengths[axis] = self.scope.claim(f"{self.index[axis]}_count")
            self.setup.insert(0, f"{self._lengths[axis]} = {array}.shape[{view.axes.index(axis)}]")
        return self._lengths[axis]

    def is_tiled(self, axis: Axis) -> bool:
        return self.tile is not None and axis is self.tile.axis

    def unbound(self, axes: Axes) -> Axes:
        """Those of `axes` that the outer loops leave to a sweep."""
        return tuple(axis for axis in axes if self.is_tiled(axis) or axis not in self.nest.outer)

    def loop(self, axis: Axis) -> str:
        tile = self.tile
        span = f"{tile.first}, {tile.end}" if tile and axis is tile.axis else self.length(axis)
        return f"for {self.index[axis]} in range({span}):"

    def loops(self, axes: Axes) -> list[str]:
        return list(map(self.loop, self.unbound(axes)))

    def element(self, array: str, axes: Axes, instead: dict[Axis, str] | None = None) -> str:
        index = self.index | (instead or {})
        if self.joined:  # the last index runs on through the contiguous axis before it
            index[self.nest.run[0]] = "0"
        return f"{array}[{', '.join(index[axis] for axis in axes) or '()'}]"

    def slot(self, value: Value, role: str, axes: Axes, dtype: str = "real") -> str:
        """The element of a scratch array, made on first use; a variable if it has no axes."""
        tile = self.tile
        if (value, role) not in self._slots:
            name, axes = self.scope.claim(role), self.unbound(axes)
            self._slots[value, role] = name, axes
            dtype = "np.bool_" if value.is_bool else dtype
            sizes = [tile.height if tile and a is tile.axis else self.length(a) for a in axes]
            shape = tuple_of(sizes) if sizes[1:] else "".join(sizes)
            self.setup.append(
                f"{name} = np.zeros({shape}, {dtype})" if axes else f"{name} = {dtype}(0)"
            )
        name, axes = self._slots[value, role]
        within = {tile.axis: f"{self.index[tile.axis]} - {tile.first}"} if tile else {}
        return self.element(name, axes, within) if axes else name
