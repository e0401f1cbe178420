"""Run each loop over lanes a vector at a time: whole vectors, and then one that is partly live.

It also spells out every accumulator, so that a target sees only loads and stores.
"""

import attrs

from normc_codegen.loops.expressions import (
    Buffer,
    Const,
    Element,
    Expr,
    Op,
    Opcode,
    Type,
    Var,
    across_lanes,
    apply,
    fma,
    index_variable,
    literal_of,
    maximum,
    minimum,
    where,
    whole,
)
from normc_codegen.loops.statements import (
    Accumulate,
    Allocate,
    Body,
    For,
    If,
    Kind,
    Let,
    Program,
    Statement,
    Store,
    Sweep,
)
from normc_codegen.loops.traversal import (
    elements_in,
    find,
    following,
    lanes_of_sum,
    most_steps,
    rewrite,
    variables_in,
    width_for,
    width_of,
    with_bodies,
    with_expressions,
)
from normc_codegen.schedule.values import Merge
from normc_ir.core.sizes import factor_of

_ACROSS_LANES = {Merge.sum: Opcode.lane_sum, Merge.max: Opcode.lane_max, Merge.min: Opcode.lane_min}


def _merged(merge: Merge, total: Expr, term: Expr) -> Expr:
    if merge is not Merge.sum:
        return apply(
            Opcode.maximum if merge is Merge.max else Opcode.minimum, total, term.to(total.type)
        )
    if isinstance(term, Op) and term.code is Opcode.multiply and term.type is total.type:
        return fma(*term.arguments, total)  # type: ignore[call-arg]
    return total + term.to(total.type)


def _start(allocation: Allocate, target: Element) -> list[Statement]:
    """Allocate the target's buffer, and give an accumulator its first value."""
    if allocation.merge is None:
        return [Allocate(target.buffer)]
    value = False if target.type is Type.bool else allocation.merge.value
    return [Allocate(target.buffer), Store(target, Const(target.type, 1, value))]


def _vector(buffer: Buffer, lanes: int, index: tuple[Expr, ...] = ()) -> Element:
    """Of a buffer whose last dimension is its lanes."""
    return Element(buffer.type, lanes, buffer, (*index, whole(0)), len(index))


class _Widening:
    """One copy of a loop's body, on vectors."""

    def __init__(
        self, loop: For, lanes: int, live: Expr | None, totals: dict[Buffer, Buffer]
    ) -> None:
        self.lanes, self.live, self.totals = lanes, live, totals
        # An index that follows the loop's stays a number: that of the first lane.
        self.moving = {v for v in following(loop.variable, loop.body) if v.type is Type.i64}
        self.variables: dict[Expr, Expr] = {}
        self.private: dict[Buffer, Buffer] = {}

    def expression(self, x: Expr) -> Expr:
        if not isinstance(x, Element):
            return self.variables.get(x, x) if isinstance(x, Var) else x
        if wide := self.private.get(x.buffer) or self.totals.get(x.buffer):
            return _vector(wide, self.lanes, x.index)
        for dim, index in enumerate(x.index):
            if x.buffer.strides[dim] != 0 and not self.moving.isdisjoint(variables_in(index)):
                return Element(x.type, self.lanes, x.buffer, x.index, dim, self.live)
        return x

    def only_live(self, new: Expr, old: Expr | float) -> Expr:
        if not self.live:
            return new
        return where(Op(Type.bool, self.lanes, Opcode.first_lanes, (self.live,)), new, old)

    def accumulate(self, total: Accumulate, is_shared: bool) -> Store:
        """Lanes that do not exist repeat the first, which matters to a sum alone."""
        target, merge, term = total.target, total.merge, total.value
        if target.lanes > 1:
            merged = _merged(merge, target, term)
            return Store(
                target,
                self.only_live(merged, target) if is_shared and merge is Merge.sum else merged,
            )
        term = term if term.lanes > 1 else Op(term.type, self.lanes, Opcode.spread, (term,))
        term = self.only_live(term, 0.0) if merge is Merge.sum else term
        return Store(target, _merged(merge, target, across_lanes(_ACROSS_LANES[merge], term)))

    def rule(self, old: Statement) -> list[Statement]:
        if isinstance(old, Allocate):
            buffer = old.buffer
            self.private[buffer] = Buffer(buffer.name, buffer.type, (*buffer.shape, self.lanes))
            return _start(old, _vector(self.private[buffer], self.lanes))
        new = with_expressions(old, self.expression)
        match new:
            case Let(target=Var() as target, value=value) if value.lanes > 1:
                self.variables[target] = wide = Var(value.type, value.lanes, target.name)
                return [Let(wide, value)]
            case Accumulate():
                return [self.accumulate(new, new.target.buffer in self.totals.values())]
            case If(condition=condition):
                new = attrs.evolve(new, condition=across_lanes(Opcode.lane_any, condition))
        return [with_bodies(new, lambda body: rewrite(body, self.rule))]


class _Vectorizer:
    def __init__(self, vector_bytes: int) -> None:
        self.vector_bytes = vector_bytes
        # Accumulators that have a total for each lane. A sum may need several vectors of them.
        self.totals: dict[Buffer, list[Buffer]] = {}
        self.merges: dict[Buffer, Merge] = {}

    def type_of(self, loop: For) -> Type:
        types = {let.value.type for let in find(Let, loop.body)} - {Type.i64}
        is_wide = Type.f64 in types or (
            not types and any(x.type is Type.f64 for x in elements_in(loop.body))
        )
        return Type.f64 if is_wide else Type.f32

    def width(self, loop: For) -> int:
        return width_of(loop, self.vector_bytes // self.type_of(loop).bytes)

    def loop(self, loop: For) -> list[Statement]:
        """Each step takes one vector for each of a sum's vectors of totals."""
        used = {s.target.buffer for s in find(Accumulate, loop.body)} & self.totals.keys()
        count = max((len(self.totals[buffer]) for buffer in used), default=1)
        width, start, stop, most = self.width(loop), loop.start, loop.stop, most_steps(loop)
        step, variable = count * width, loop.variable

        def body(piece: int, lanes: int, live: Expr | None = None) -> Body:
            totals = {x: self.totals[x][piece % len(self.totals[x])] for x in used}
            return rewrite(loop.body, _Widening(loop, lanes, live, totals).rule)

        def at(first: Expr, piece: int, *work: Statement) -> Sweep:
            return Sweep((Let(variable, first + piece * width), *work))

        statements: list[Statement] = []
        if most is None or most >= step:
            top = index_variable("first") if count > 1 else variable
            pieces = tuple(at(top, n, *body(n, width)) for n in range(count) if count > 1)
            statements.append(
                For(pieces or body(0, width), top, start, stop - (step - 1), step=whole(step))
            )
        first = start + maximum(stop - start, 0) // step * step if statements else start
        if (left := literal_of(stop - first)) is None:
            live = minimum(stop - variable, width) if count > 1 else stop - variable
            lasts = (If(body(n, width, live), variable < stop) for n in range(count))
            return [*statements, *(at(first, n, last) for n, last in enumerate(lasts))]
        for n, rest in enumerate(range(left, 0, -width)):
            lanes = width_for(rest, width)
            statements.append(at(first, n, *body(n, lanes, None if rest >= lanes else whole(rest))))
        return statements

    def vectors(self, buffer: Buffer) -> list[Element]:
        return [_vector(x, int(factor_of(x.shape[0]))) for x in self.totals[buffer]]

    def read(self, x: Expr) -> Expr:
        if not (isinstance(x, Element) and x.buffer in self.totals):
            return x
        vectors = list[Expr](self.vectors(x.buffer))
        while half := len(vectors) // 2:  # as `lane_sum` would add the halves of one wide vector
            vectors = list(map(Expr.__add__, vectors[:half], vectors[half:]))
        return across_lanes(_ACROSS_LANES[self.merges[x.buffer]], vectors[0])

    def rule(self, statement: Statement) -> list[Statement]:
        match statement:
            case For(kind=Kind.LANES):
                return self.loop(statement)
            case Allocate(buffer=buffer) if buffer in self.totals:
                return [s for vector in self.vectors(buffer) for s in _start(statement, vector)]
            case Allocate(buffer=buffer):
                return _start(statement, buffer.at())
        statement = with_expressions(statement, self.read)
        if isinstance(statement, Accumulate):
            return [
                Store(statement.target, _merged(statement.merge, statement.target, statement.value))
            ]
        return [with_bodies(statement, lambda body: rewrite(body, self.rule))]

    def widen_accumulators(self, body: Body) -> None:
        allocations = {s.buffer: s for s in find(Allocate, body)}
        self.merges = {buffer: s.merge for buffer, s in allocations.items() if s.merge}
        for loop in (loop for loop in find(For, body) if loop.kind is Kind.LANES):
            own = {allocation.buffer for allocation in find(Allocate, loop.body)}
            for buffer in {s.target.buffer for s in find(Accumulate, loop.body)} - own:
                if buffer in self.merges:
                    width = lanes = self.width(loop)
                    if self.merges[buffer] is Merge.sum and allocations[buffer].keeps_order:
                        lanes = lanes_of_sum(loop, self.vector_bytes, self.type_of(loop))
                    wide = (
                        Buffer(buffer.name, buffer.type, (width,)) for _ in range(lanes // width)
                    )
                    self.totals[buffer] = list(wide)


def vectorize(program: Program, vector_bytes: int) -> Program:
    vectorizer = _Vectorizer(vector_bytes)
    vectorizer.widen_accumulators(program.body)
    return attrs.evolve(program, body=rewrite(program.body, vectorizer.rule))
