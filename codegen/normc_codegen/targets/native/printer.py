"""Print a program of the loop IR as LLVM's assembly language.

It becomes `i32 main(i64 *frame)`, where the frame holds the address of `run_blocks` (see
`threads.py`), that of each array, and the value of each symbol. A block, an attempt, and each piece
of a long body is a function of its own, which finds what it needs in a closure.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from normc_codegen import machine
from normc_codegen.loops.expressions import Buffer, Length, Op, length
from normc_codegen.loops.statements import (
    Allocate,
    Attempt,
    Body,
    Fail,
    Failure,
    For,
    If,
    Let,
    Parallel,
    Prefetch,
    Program,
    Statement,
    Store,
    Sweep,
)
from normc_codegen.loops.traversal import bodies_of, parts_of
from normc_codegen.machine import Processor
from normc_codegen.targets.native.assembly import NULL, Function, Lines, Module, Operand, i32, i64
from normc_codegen.targets.native.instructions import CACHE_LINE, Instructions
from normc_ir.core.sizes import Size, product, symbols_of

_RUN_BLOCKS = "run_blocks"


def _symbol(name: str) -> Size:
    return Size(1, (name,))


class _Heap:
    """One allocation for the large buffers of a function and its pieces, made as it opens."""

    def __init__(self, owner: _Part) -> None:
        self.owner, self.size = owner, i64(0)
        self.sizing, self.allocating, self.placing = (owner.code.gap() for _ in range(3))
        self.start: Operand | None = None

    def place(self, buffer: Buffer) -> None:
        code, offset = self.owner.code, self.size
        with code.writing_to(self.sizing):
            size = self.owner.instructions().operand(
                length(product(buffer.shape)) * buffer.type.bytes
            )
            lines = code.binary("and", code.binary("add", size, CACHE_LINE - 1), -CACHE_LINE)
            self.size = code.binary("add", offset, lines)
        with code.writing_to(self.placing):
            self.owner.known[buffer] = code.offset(Operand("ptr", "%heap"), offset, "i8")

    def close(self) -> None:
        code = self.owner.code
        if not self.sizing:
            return
        with code.writing_to(self.allocating):
            memory = code.call("ptr", "malloc", code.binary("add", self.size, CACHE_LINE))
            with code.when(code.compare("eq", memory, NULL), is_rare=True):
                code.leave(i32(Failure.NO_MEMORY))
            skew = code.binary("sub", i64(0), code.cast("ptrtoint", memory, "i64"))
            code.do(
                f"%heap = getelementptr i8, {memory}, {code.binary('and', skew, CACHE_LINE - 1)}"
            )
        with code.writing_to(code.closing):
            code.call("void", "free", memory)


class _Part:
    """One function. What it takes from its caller, or gives back, is found at its first use."""

    def __init__(self, printer: _Printer, code: Function, caller: _Part | None = None) -> None:
        self.printer, self.code, self.caller = printer, code, caller
        self.known: dict[object, Operand] = {}
        self.made_by: dict[object, _Part] = {}  # the variables of its pieces
        self.stack_bytes = 0
        self.heap: _Heap | None = caller.heap if caller else None
        if caller:
            self.closure = Operand("ptr", f"%{code.pointer.text[1:]}")  # as the caller names it
            self.closure_bytes = 0
            self.before_call, self.after_call, self.at_end = caller.code.gap(), Lines(), Lines()

    def instructions(self) -> Instructions:
        return Instructions(self.code, self.printer.processor, self.lookup)

    # Closures

    def slot(self, value: Operand) -> int:
        lanes = int(value.type[1:].split()[0]) if value.type[0] == "<" else 1
        self.closure_bytes += 8 * lanes
        return self.closure_bytes - 8 * lanes

    def take(self, thing: object) -> Operand:
        assert self.caller, thing
        outer, value = self.caller.code, self.caller.lookup(thing)
        offset = self.slot(value)
        with outer.writing_to(self.before_call):
            outer.store(value, outer.offset(self.closure, offset, "i8"))
        with self.code.writing_to(self.code.opening):
            return self.code.load(
                value.type, self.code.offset(self.code.parameters[0], offset, "i8")
            )

    def give(self, thing: object) -> Operand:
        assert self.caller, thing
        outer, value = self.caller.code, self.lookup(thing)
        offset = self.slot(value)
        with self.code.writing_to(self.at_end):
            self.code.store(value, self.code.offset(self.code.parameters[0], offset, "i8"))
        with outer.writing_to(self.after_call):
            return outer.load(value.type, outer.offset(self.closure, offset, "i8"))

    def lookup(self, thing: object) -> Operand:
        if isinstance(thing, Length):
            factors = (self.lookup(_symbol(name)) for name in symbols_of(thing.dim))
            return functools.reduce(
                functools.partial(self.code.binary, "mul"), factors, i64(thing.dim.factor)
            )
        if thing not in self.known:
            piece = self.made_by.pop(thing, None)
            self.known[thing] = piece.give(thing) if piece else self.take(thing)
        return self.known[thing]

    def part(self, body: Body, has_heap: bool, block: object = None) -> _Part:
        """A function for `body`, which the next instruction is to call."""
        part = _Part(
            self.printer, Function(self.code.module, "i32", "ptr", *["i64"] * bool(block)), self
        )
        self.printer.parts.append(part)
        if block:
            part.known[block] = part.code.parameters[1]
        if has_heap:
            part.heap = _Heap(part)
        part.body(body)
        part.code.lines.append(part.at_end)
        if has_heap and part.heap:
            part.heap.close()
        return part

    def check(self, status: Operand) -> None:
        with self.code.when(self.code.compare("ne", status, 0), is_rare=True):
            self.code.leave(status)

    def call(self, body: Body, has_heap: bool = True) -> _Part:
        part = self.part(body, has_heap)
        self.check(self.code.call("i32", part.code.pointer, part.closure))
        self.code.lines.append(part.after_call)
        return part

    # Statements

    def body(self, body: Body) -> None:
        weight = self.printer.weight
        if sum(map(weight, body)) <= machine.LONGEST_FUNCTION:
            for statement in body:
                self.statement(statement)
            return
        for allocation in body:
            if isinstance(allocation, Allocate):
                self.allocate(allocation)
        for piece in _pieces([s for s in body if not isinstance(s, Allocate)], weight):
            if weight(piece[0]) > machine.LONGEST_FUNCTION:  # its own body will be cut up
                self.statement(piece[0])
                continue
            part = self.call(piece, has_heap=False)
            for let in piece:
                if isinstance(let, Let):
                    self.known.pop(_key(let), None)
                    self.made_by[_key(let)] = part

    def allocate(self, allocation: Allocate) -> None:
        buffer = allocation.buffer
        size = product([*buffer.shape, buffer.type.bytes])
        if allocation.reuses:
            self.known[buffer] = self.lookup(allocation.reuses)
        elif isinstance(size, int) and (
            size <= 512 or self.stack_bytes + size <= machine.STACK_BYTES
        ):
            self.stack_bytes += size
            self.known[buffer] = self.code.stack(
                f"[{size} x i8]", CACHE_LINE if buffer.shape else 8
            )
        else:
            assert self.heap
            self.heap.place(buffer)

    def statement(self, statement: Statement) -> None:
        code, write = self.code, self.instructions()
        match statement:
            case Let(value=value):
                self.known[_key(statement)] = write.operand(value)
            case Store(target=target, value=value):
                write.store(target, value, statement.bypasses_cache)
                self.printer.bypasses_cache |= statement.bypasses_cache
            case Allocate():
                self.allocate(statement)
            case Prefetch(target=target, beyond=beyond):
                write.prefetch(target, beyond)
            case Sweep(body=body):
                self.body(body)
            case For(start=start, stop=stop, step=step):
                with code.count(*map(write.operand, (start, stop, step))) as index:
                    self.known[statement.variable] = index
                    self.body(statement.body)
            case If(condition=condition):
                with code.when(write.operand(condition), statement.is_rare):
                    self.body(statement.body)
            case Fail(reason=reason):
                code.leave(i32(reason))
            case Attempt():
                self.call(statement.body)
                with code.when(write.operand(statement.in_doubt), is_rare=True):
                    self.call(statement.fallback)
            case Parallel():
                self.parallel(statement, write.operand(statement.count))
            case _:
                raise AssertionError(f"{statement} should have been vectorized")

    def parallel(self, blocks: Parallel, count: Operand) -> None:
        self.printer.bypasses_cache = False
        run_blocks = self.lookup(_RUN_BLOCKS)
        part = self.part(blocks.body, True, blocks.block)
        if self.printer.bypasses_cache:  # such stores are not otherwise ordered with later ones
            part.at_end.append("fence seq_cst")
        self.check(self.code.call("i32", run_blocks, part.code.pointer, part.closure, count))


def _key(let: Let) -> object:
    return let.target.dim if isinstance(let.target, Length) else let.target


def _pieces(body: list[Statement], weight: Callable[[Statement], int]) -> Iterator[Body]:
    piece, total = list[Statement](), 0
    for statement in body:
        if piece and total + weight(statement) > machine.LONGEST_FUNCTION:
            yield tuple(piece)
            piece, total = [], 0
        piece.append(statement)
        total += weight(statement)
    if piece:
        yield tuple(piece)


class _Printer:
    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self.parts: list[_Part] = []
        self.bypasses_cache = False
        self.weights: dict[Statement, int] = {}

    def weight(self, statement: Statement) -> int:
        """About how many instructions it adds to the function that it stands in."""
        if statement not in self.weights:
            own = 1
            if isinstance(statement, Let):
                ops = (x for x in parts_of(statement.value) if isinstance(x, Op))
                own = sum(machine.COSTS.get(x.code.name, 1) for x in ops) or 1
            inner = () if isinstance(statement, Parallel | Attempt) else bodies_of(statement)
            self.weights[statement] = own + sum(self.weight(s) for body in inner for s in body)
        return self.weights[statement]


def to_assembly(program: Program, processor: Processor) -> str:
    printer, module = _Printer(processor), Module()
    code = Function(module, "i32", "ptr", name="main")
    main = _Part(printer, code)
    given = [_RUN_BLOCKS, *program.arrays, *map(_symbol, program.symbols)]
    for position, thing in enumerate(given):
        type = "i64" if isinstance(thing, Size) else "ptr"
        main.known[thing] = code.load(type, code.offset(code.parameters[0], position))
    defined = sum(isinstance(s, Let) and isinstance(s.target, Length) for s in program.body)
    main.body(program.body[:defined])
    main.call(program.body[defined:])
    for part in printer.parts:
        assert part.caller
        part.caller.code.opening.insert(
            0, f"{part.closure.text} = alloca [{part.closure_bytes} x i8], align 8"
        )
    return str(module)
