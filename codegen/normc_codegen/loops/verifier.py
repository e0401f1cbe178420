"""Prove, for all sizes, that a program touches no memory outside its buffers.

It also checks that each name is defined where it is used, that types agree, and that no index is
divided by zero.
"""

from normc_codegen.loops.expressions import (
    Buffer,
    Const,
    Element,
    Expr,
    Length,
    Op,
    Opcode,
    Type,
    Var,
    length,
)
from normc_codegen.loops.inequalities import Linear, assume, proves, retract, unknown
from normc_codegen.loops.statements import (
    Accumulate,
    Allocate,
    Body,
    For,
    If,
    Let,
    Parallel,
    Prefetch,
    Program,
    Statement,
    Store,
)
from normc_codegen.loops.text import to_text
from normc_codegen.loops.traversal import bodies_of, expressions_of
from normc_ir.core.sizes import Dim, factor_of, product, symbols_of


class VerifierError(AssertionError):
    """The compiler built loops that it cannot prove safe. That is a fault in normc."""


class _Verifier:
    def __init__(self, program: Program) -> None:
        # What is in scope, in order of definition. Only an index has a value.
        self.known: dict[Var | Buffer, Linear | None] = dict.fromkeys(program.arrays)
        self.symbols = set(program.symbols)
        self.products: dict[tuple[str, ...], Linear] = {}
        self.extremes: dict[object, Linear] = {}
        self.views: set[Buffer] = set()

    def require(self, holds: bool, claim: str) -> None:
        if not holds:
            raise VerifierError(f"cannot prove that {claim}")

    def size(self, dim: Dim) -> Linear:
        if isinstance(dim, int):
            return Linear(dim)
        if dim.symbols not in self.products:
            self.require(self.symbols.issuperset(dim.symbols), f"{dim} is defined")
            assume(self.products.setdefault(dim.symbols, unknown()))
        return self.products[dim.symbols] * factor_of(dim)

    def index(self, x: Expr) -> Linear:
        self.require(x.type is Type.i64 and x.lanes == 1, "an index is one integer")
        match x:
            case Const():
                return Linear(int(x.value))
            case Length():
                return self.size(x.dim)
            case Var() if value := self.known.get(x):
                return value
            case Op(arguments=(a, b)):
                return self.arithmetic(x.code, self.index(a), self.index(b))
            case Op(code=Opcode.where, arguments=(condition, a, b)):
                self.expression(condition)
                return unknown(self.index(a), self.index(b))
        raise VerifierError(f"cannot prove anything of the index {x}")

    def arithmetic(self, code: Opcode, a: Linear, b: Linear) -> Linear:
        if code in (Opcode.add, Opcode.subtract):
            return a + b if code is Opcode.add else a - b
        if code is Opcode.multiply and not (a.terms and b.terms):
            return a * b.constant if a.terms else b * a.constant
        if code in (Opcode.minimum, Opcode.maximum):
            # Two copies of one limit, as a loop and its last vector have, are the same unknown.
            key = code, a.key, b.key
            if key not in self.extremes:
                self.extremes[key], sign = unknown(a, b), 1 if code is Opcode.maximum else -1
                assume((self.extremes[key] - a) * sign, (self.extremes[key] - b) * sign)
            return self.extremes[key]
        result = unknown()
        if code is Opcode.multiply:
            assume(*(result - least for least in (0, 1) if proves(a - least) and proves(b - least)))
        elif code in (Opcode.divide, Opcode.remainder):
            self.require(proves(a) and proves(b - 1), "a division is of naturals, and not by zero")
            assume(result, b - 1 - result if code is Opcode.remainder else a - result)
        return result

    def buffer(self, buffer: Buffer) -> None:
        self.require(buffer.memory in self.known, f"{buffer.name} is allocated")
        if buffer.base and buffer not in self.views:
            fits = product(buffer.shape) == product(buffer.base.shape)
            self.require(fits and buffer.type is buffer.base.type, f"{buffer.name} fits its base")
            self.views.add(buffer)

    def element(self, x: Element) -> None:
        buffer = x.buffer
        self.buffer(buffer)
        self.require(len(x.index) == len(buffer.shape), f"{buffer.name} has an index per dimension")
        count = self.index(x.live) if x.live else Linear(x.lanes)
        self.require(proves(count - 1), f"a vector of {buffer.name} has a first lane")
        for dim, (index, size) in enumerate(zip(x.index, buffer.shape, strict=True)):
            first = self.index(index)
            end = first + (count if dim == x.along else 1)
            if not (proves(first) and proves(self.size(size) - end)):
                raise VerifierError(f"cannot prove that index {dim} of {buffer.name} is in range")

    def expression(self, x: Expr) -> None:
        if isinstance(x, Element):
            self.element(x)
        elif isinstance(x, Var):
            self.require(x in self.known, f"{x.name} is defined")
        elif x.type is Type.i64:
            self.index(x)
        elif isinstance(x, Op):
            for argument in x.arguments:
                self.expression(argument)

    def define(self, thing: Var | Buffer, value: Linear | None = None) -> None:
        self.require(thing not in self.known, f"{thing.name} is defined only once")
        self.known[thing] = value

    def body(self, body: Body, variable: Var | None = None, value: Linear | None = None) -> None:
        outside = len(self.known)
        if variable:
            self.define(variable, value)
        for statement in body:
            self.statement(statement)
        while len(self.known) > outside:
            self.known.popitem()

    def loop(self, variable: Var, start: Expr, stop: Expr, body: Body) -> None:
        first, end, value = self.index(start), self.index(stop), unknown()
        assume(value - first, end - 1 - value)
        self.body_if(end - 1 - first, body, variable, value)

    def body_if(
        self, fact: Linear, body: Body, variable: Var | None = None, value: Linear | None = None
    ) -> None:
        """A body that runs only where `fact` is at least 0."""
        if fact.terms or fact.constant >= 0:
            assume(fact)
            self.body(body, variable, value)
            retract(fact)

    def symbol(self, target: Length, value: Linear) -> None:
        """Only its sign is remembered, which keeps later proofs short."""
        self.require(proves(value), f"{target.dim} is not negative")
        self.symbols.update(symbols_of(target.dim))
        assume(self.size(target.dim) - int(proves(value - 1)))

    def statement(self, statement: Statement) -> None:
        match statement:
            case Let(target=Length() as target, value=value):
                self.symbol(target, self.index(value))
            case Let(target=Var(type=Type.i64) as target, value=value):
                self.define(target, self.index(value))
            case Let(target=Var() as target, value=value):
                self.expression(value)
                is_alike = (target.type, target.lanes) == (value.type, value.lanes)
                self.require(is_alike, f"{target.name} has its value's type")
                self.define(target)
            case Store(target=target, value=value) | Accumulate(target=target, value=value):
                self.element(target)
                self.expression(value)
                widens = isinstance(statement, Accumulate) and target.type is Type.f64
                fits = (widens or value.type is target.type) and value.lanes in (1, target.lanes)
                self.require(fits, f"{target.buffer.name} is given a value of its type")
            case Allocate(buffer=buffer, reuses=reuses):
                self.size(product(buffer.shape))
                if reuses:
                    self.buffer(Buffer(buffer.name, buffer.type, buffer.shape, base=reuses))
                self.define(buffer)
            case Prefetch(target=target):
                self.buffer(target.buffer)
            case For(variable=variable, start=start, stop=stop, body=body):
                self.require(proves(self.index(statement.step) - 1), "a loop moves forward")
                self.loop(variable, start, stop, body)
            case Parallel(block=block, count=count, body=body):
                self.loop(block, length(0), count, body)
            case If(condition=Op(code=Opcode.less, arguments=(a, b))) if a.type is Type.i64:
                self.body_if(self.index(b) - 1 - self.index(a), statement.body)
            case _:
                for x in expressions_of(statement):
                    self.expression(x)
                for body in bodies_of(statement):
                    self.body(body)


def verify(program: Program, after: str = "") -> None:
    try:
        _Verifier(program).body(program.body)
    except VerifierError as error:
        error.add_note(f"in these loops{f', after {after}' * bool(after)}:\n{to_text(program)}")
        raise
