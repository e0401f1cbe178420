"""A graph as a function of arrays. It builds machine code for each kind of call as that comes."""

from collections.abc import Callable, Hashable, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy import ndarray

from normc_codegen import machine
from normc_codegen.loops.lowering import symbols_for
from normc_codegen.schedule.axes import Axes, volume
from normc_codegen.schedule.plan import Plan, Schedule
from normc_codegen.schedule.scheduler import schedule
from normc_codegen.schedule.storage import C_ORDER, Arrangement, Storage, View
from normc_codegen.schedule.values import Matmul
from normc_codegen.targets import pool
from normc_codegen.targets.native import compiler
from normc_codegen.targets.native.entry import Entry, bind
from normc_codegen.targets.native.printer import to_assembly
from normc_codegen.targets.native.segments import Segment, Variant, segments_of
from normc_codegen.targets.numpy.helpers.common import matmul
from normc_codegen.targets.numpy.helpers.results import deliver, room_for, split_out
from normc_ir.core.graph import Graph
from normc_ir.core.matrices import absorb_zeros
from normc_ir.core.sizes import resolve
from normc_ir.core.types import Array
from normc_ir.interpreter import bind_arguments, bind_shapes

_MOST_CALLS = 256  # kinds of call that a function remembers


class _Builds:
    """The schedules and the machine code of one graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.processor = graph, compiler.host()
        self.schedules: dict[tuple[Arrangement, ...], Schedule] = {}
        self.segments: dict[Plan, list[Segment]] = {}
        self.built: dict[tuple[Segment, Variant], compiler.MachineCode] = {}

    def plan(
        self, inputs: Sequence[Array], sizes: dict[str, int], is_rescued: bool
    ) -> tuple[Plan, list[Segment]]:
        arrangements = tuple(map(Arrangement.of, inputs))
        with compiler.COMPILING:
            if arrangements not in self.schedules:
                self.schedules[arrangements] = schedule(self.graph, arrangements, strips=True)
            planned = self.schedules[arrangements]
            planned = planned.rescue() if is_rescued and planned.rescue else planned
            plan = next(plan for plan in planned.plans if plan.suits(sizes))
            if plan not in self.segments:
                self.segments[plan] = segments_of(planned, plan)
        return plan, self.segments[plan]

    def code(self, segment: Segment, variant: Variant) -> compiler.MachineCode:
        with compiler.COMPILING:
            if (segment, variant) not in self.built:
                program = segment.program(variant)
                assembly = to_assembly(program, self.processor)
                self.built[segment, variant] = compiler.MachineCode(assembly, self.processor)
        return self.built[segment, variant]


class _Call:
    """One kind of call: all that follows from the shapes and strides of the inputs."""

    def __init__(self, builds: _Builds, inputs: Sequence[Array], has_fallback: bool) -> None:
        self.builds, self.sizes = builds, bind_shapes(builds.graph, [x.shape for x in inputs])
        self.plan, self.segments = builds.plan(inputs, self.sizes, has_fallback)
        self.schedule = planned = self.segments[0].schedule
        for storage, x in zip(planned.inputs, inputs, strict=True):
            for dim, symbol in storage.stride_symbols.items():
                self.sizes[symbol] = x.strides[dim] // x.itemsize
        space = max(self.plan.spaces, key=self.elements_in, default=())
        self.elements = self.elements_in(space)
        bypasses_cache = self.bytes_moved > machine.BYPASS_BYTES
        self.variant = Variant(self.vector_bytes(space), frozenset(), bypasses_cache, has_fallback)
        self.makers = list(map(self.maker, planned.outputs))
        self.entries: dict[Hashable, Entry] = {}

    def elements_in(self, space: Axes) -> int:
        return resolve(volume(space), self.sizes)

    @property
    def bytes_moved(self) -> int:
        types = (storage.type for storage in (*self.schedule.inputs, *self.schedule.outputs))
        return sum(resolve(t.shape.size, self.sizes) * t.dtype.dtype.itemsize for t in types)

    def vector_bytes(self, space: Axes) -> int:
        """Narrow for many short rows, which the transforms see only if their length is literal."""
        length = max((self.elements_in(each[-1:]) for each in self.plan.spaces), default=0)
        is_short = length * 4 <= machine.SHORT_VECTOR_BYTES and self.elements > machine.UNCUT
        if is_short and not isinstance(space[-1].size, int):
            return machine.SHORT_VECTOR_BYTES
        return self.builds.processor.vector_bytes

    def maker(self, storage: Storage) -> Callable[[], Array]:
        shape, dtype = storage.type.shape.resolve(self.sizes), storage.type.dtype.dtype
        strides = tuple(resolve(stride, self.sizes) * dtype.itemsize for stride in storage.strides)
        return pool.maker(shape, dtype, None if storage.arrangement == C_ORDER else strides)

    def entry(self, segment: Segment, variant: Variant, arguments: Sequence[Array]) -> Entry:
        """It makes the segment's outputs, unless they are among the arguments."""
        key = segment, variant, *[x.strides for x in arguments]
        if key not in self.entries:
            makers = self.makers if len(arguments) < len(segment.arrays) else []
            constants = [s.data for s in segment.constants if s.data is not None]
            symbols = [self.sizes[name] for name in symbols_for(self.schedule, segment.arrays)]
            code = self.builds.code(segment, variant)
            self.entries[key] = bind(code, arguments, makers, constants, symbols, self.elements)
        return self.entries[key]

    def targets(self, inputs: dict[Storage, Array], outs: Sequence[Any], label: str) -> list[Array]:
        """The arrays to compute the results in: `outs` themselves, where that is safe."""
        targets = []
        for position, (output, out) in enumerate(zip(self.schedule.outputs, outs, strict=True)):
            if out is not None:
                may_be = [inputs[s] for s in self.plan.overwritable.get(output, ())]
                dtype, shape = output.type.dtype.dtype, output.type.shape.resolve(self.sizes)
                rule = f"{label}{f'[{position}]' if outs[1:] else ''} must be {output.type}"
                out = room_for(out, dtype, shape, rule, [*inputs.values()], may_be).view(dtype)
            is_usable = out is not None and output.arrangement == C_ORDER
            targets.append(out if is_usable else self.makers[position]())
        return targets

    def run(self, variant: Variant, arrays: dict[Storage, Array]) -> bool:
        """Whether every segment ran to its end."""
        for segment in self.segments:
            if segment.is_matmul:
                self.multiply(segment, arrays)
                continue
            arguments = [
                arrays[s] if s in arrays else arrays.setdefault(s, self.maker(s)())
                for s in segment.arrays
            ]
            if self.entry(segment, variant, arguments)(*arguments) is None:
                return False
        return True

    @np.errstate(all="ignore")
    def multiply(self, segment: Segment, arrays: dict[Storage, Array]) -> None:
        def operand(view: View) -> Array:
            x = np.asarray(arrays.get(view.storage, view.storage.data))
            x = x.reshape(view.shape.resolve(self.sizes))
            return x.transpose([view.layout.index(axis) for axis in view.axes])

        (pass_,) = segment.passes
        a, b = map(operand, pass_.operands)
        product = matmul(a, b, self.schedule.work.dtype)
        if isinstance(value := pass_.writes[0].value, Matmul) and value.absorbs:
            product = absorb_zeros(product, a, b)
        arrays[pass_.writes[0].view.storage] = np.asarray(product, np.float64, order="C")


def _overlaps(out: Any, inputs: Sequence[Array]) -> bool:
    """If so, the call could not start again."""
    outs = (y for y in (out if isinstance(out, tuple) else [out]) if isinstance(y, ndarray))
    return any(np.may_share_memory(x, y) for x, y in product(inputs, outs))


class NativeFunction:
    """Takes one array per input, and optionally `out=`, as an emitted function does."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.recent: Entry | None = None  # that of the latest call, which a caller may try first
        self.has_fallback = False  # until some call has a row in doubt
        self._builds = _Builds(graph)
        self._dtypes = [node.dtype.dtype for node in graph.inputs]
        self._calls: dict[Hashable, _Call] = {}

    def __call__(self, /, *given: Any, out: Any = None, **named: Any) -> Any:
        recent = self.recent
        if recent and out is None and not named and (result := recent(*given)) is not None:
            return result
        inputs = self._as_inputs(self._in_order(given, named) if named else given)
        has_fallback = self.has_fallback or (out is not None and _overlaps(out, inputs))
        key = has_fallback, *[(x.shape, x.strides) for x in inputs]
        if (call := self._calls.get(key)) is None:
            if any(stride % x.itemsize for x in inputs for stride in x.strides):
                return self(*map(np.array, inputs), out=out)  # loops count strides in elements
            if len(self._calls) >= _MOST_CALLS:
                self._calls.clear()
            call = self._calls[key] = _Call(self._builds, inputs, has_fallback)
        results = self._run(call, inputs, out)
        if results is not None:
            return results
        bind_arguments(self.graph, inputs)  # which refuses a bad eps
        if has_fallback:
            raise MemoryError(f"{self.graph.name}: there is no memory for its scratch arrays")
        self.has_fallback, self.recent = True, None
        return self(*inputs, out=out)

    def _in_order(self, given: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        missing = self.graph.input_names[len(given) :]
        if set(missing) != named.keys():
            rule = f"{self.graph.name}: the arguments by name must be {list(missing)}"
            raise TypeError(f"{rule}, got {list(named)}")
        return *given, *(named[name] for name in missing)

    def _as_inputs(self, given: Sequence[Any]) -> list[Array]:
        """Plain arrays with the very dtype objects that an entry expects."""
        inputs = []
        for x, dtype in zip(given, self._dtypes, strict=False):
            if type(x) is ndarray and x.dtype is dtype:
                inputs.append(x)
            elif isinstance(x, ndarray | np.generic) and x.dtype == dtype and not np.ma.isMA(x):
                inputs.append(np.asarray(x).view(dtype))
        if len(inputs) == len(given) == len(self._dtypes):
            return inputs
        return self._as_inputs(bind_arguments(self.graph, given)[0])

    def _run(self, call: _Call, inputs: list[Array], out: Any) -> Any:
        """The results, or None if the program failed."""
        variant = call.variant
        if out is None and not call.segments[1:]:
            self.recent = entry = call.entry(call.segments[0], variant, inputs)
            return entry(*inputs)
        count, label = len(self.graph.outputs), f"{self.graph.name}: out"
        outs = split_out(out, count, label) if count > 1 else [out]
        arrays = dict(zip(call.schedule.inputs, inputs, strict=True))
        outputs = call.targets(arrays, outs, label)
        pairs = product(arrays.items(), outputs if out is not None else ())
        overwritten = frozenset([s for (s, x), y in pairs if np.may_share_memory(x, y)])
        arrays.update(zip(call.schedule.outputs, outputs, strict=True))
        if overwritten:
            variant = variant._replace(overwritten=overwritten, bypasses_cache=False)
        if not call.run(variant, arrays):
            return None
        results = tuple(map(deliver, outputs, outs))
        return results if count > 1 else results[0]
