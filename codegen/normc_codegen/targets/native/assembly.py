"""Write LLVM's assembly language. Text is much quicker to build than llvmlite's objects."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class Operand(NamedTuple):
    type: str
    text: str

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


NULL = Operand("ptr", "null")
# Lines, and lists that may still get lines after those that follow them are written.
Lines = list[Any]


def i32(value: int) -> Operand:
    return Operand("i32", str(value))


def i64(value: int) -> Operand:
    return Operand("i64", str(value))


def address(value: int) -> Operand:
    return Operand("ptr", f"inttoptr (i64 {value} to ptr)")


def _flat(lines: Lines) -> Iterator[str]:
    for line in lines:
        yield from _flat(line) if isinstance(line, list) else (line,)


class Module:
    def __init__(self) -> None:
        self.functions: list[Function] = []
        self.declarations: dict[str, str] = {}

    def __str__(self) -> str:
        metadata = '!0 = !{!"branch_weights", i32 1, i32 1000}', "!1 = !{i32 1}"
        return "\n".join([*self.declarations.values(), *map(str, self.functions), *metadata])


class Function:
    """Code goes to the end of `lines`. `leave` runs `closing`, and then returns."""

    def __init__(self, module: Module, result: str, *parameters: str, name: str = "") -> None:
        """One without a name is private to its module."""
        self.module, self.result, self.is_private = module, result, not name
        self.pointer = Operand("ptr", f"@{name or f'part{len(module.functions)}'}")
        module.functions.append(self)
        self.parameters = [Operand(type, f"%p{n}") for n, type in enumerate(parameters)]
        self.numbers = itertools.count()
        self.opening: Lines = []
        self.closing: Lines = []
        self.constants: dict[object, Operand] = {}  # that `opening` computes
        self.lines: Lines = [self.opening]
        self.body = self.lines
        self.returned = self.variable(Operand(result, "zeroinitializer"))

    def __str__(self) -> str:
        parameters = ", ".join(map(str, self.parameters))
        head = f"{'internal ' * self.is_private}{self.result} {self.pointer.text}"
        return "\n".join(
            [
                f"define {head}({parameters}) noinline nounwind {{",
                *_flat([self.body, "br label %leave", "leave:", self.closing]),
                f"%result = load {self.result}, {self.returned}",
                f"ret {self.result} %result",
                "}",
            ]
        )

    @contextmanager
    def writing_to(self, lines: Lines) -> Iterator[None]:
        usual, self.lines = self.lines, lines
        yield
        self.lines = usual

    def gap(self) -> Lines:
        """A place to write to later."""
        self.lines.append(gap := Lines())
        return gap

    # Instructions

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def value(self, type: str, instruction: str) -> Operand:
        name = f"%v{next(self.numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return Operand(type, name)

    def binary(self, name: str, a: Operand, b: Operand | int) -> Operand:
        return self.value(a.type, f"{name} {a}, {b if isinstance(b, int) else b.text}")

    def compare(self, how: str, a: Operand, b: Operand | int) -> Operand:
        return Operand("i1", self.binary(f"icmp {how}", a, b).text)

    def cast(self, name: str, x: Operand, type: str) -> Operand:
        return x if x.type == type else self.value(type, f"{name} {x} to {type}")

    def select(self, condition: Operand, chosen: Operand, other: Operand) -> Operand:
        return self.value(chosen.type, f"select {condition}, {chosen}, {other}")

    def offset(self, pointer: Operand, count: Operand | int, type: str = "i64") -> Operand:
        count = i64(count) if isinstance(count, int) else count
        return self.value("ptr", f"getelementptr {type}, {pointer}, {count}")

    def load(self, type: str, pointer: Operand, alignment: int = 1) -> Operand:
        return self.value(type, f"load {type}, {pointer}, align {alignment}")

    def store(self, value: Operand, pointer: Operand, alignment: int = 1) -> None:
        self.do(f"store {value}, {pointer}, align {alignment}")

    def stack(self, type: str, alignment: int = 8) -> Operand:
        name = f"%v{next(self.numbers)}"
        self.opening.insert(0, f"{name} = alloca {type}, align {alignment}")
        return Operand("ptr", name)

    def variable(self, first: Operand) -> Operand:
        self.store(first, place := self.stack(first.type))
        return place

    def call(self, result: str, function: Operand | str, *arguments: Operand) -> Operand:
        """A function given by name is one of LLVM's or of the C library's."""
        if isinstance(function, str):
            types = ", ".join(x.type for x in arguments)
            self.module.declarations[function] = f"declare {result} @{function}({types})"
            function = Operand("ptr", f"@{function}")
        instruction = f"call {result} {function.text}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.value(result, instruction)
        self.do(instruction)
        return NULL

    # Control

    def label(self) -> str:
        return f"b{next(self.numbers)}"

    def jump(self, label: str, then: str = "") -> None:
        self.lines += f"br label %{label}", f"{then or self.label()}:"

    def leave(self, result: Operand) -> None:
        self.store(result, self.returned)
        self.jump("leave")

    @contextmanager
    def when(self, condition: Operand, is_rare: bool = False) -> Iterator[None]:
        taken, after = self.label(), self.label()
        self.lines += (
            f"br {condition}, label %{taken}, label %{after}{', !prof !0' * is_rare}",
            f"{taken}:",
        )
        yield
        self.jump(after, after)

    @contextmanager
    def repeat(self) -> Iterator[str]:
        """An endless loop. It gives the label that ends it."""
        top, after = self.label(), self.label()
        self.jump(top, top)
        yield after
        self.jump(top, after)

    @contextmanager
    def count(self, start: Operand, stop: Operand, step: Operand | int = 1) -> Iterator[Operand]:
        """The test is at the bottom, since no pass of LLVM's is run to move it there."""
        top, after, counter = self.label(), self.label(), self.variable(start)
        branch = f", label %{top}, label %{after}"
        is_certain = (
            start.text.isdecimal() and stop.text.isdecimal() and int(start.text) < int(stop.text)
        )
        entering = (
            f"br label %{top}" if is_certain else f"br {self.compare('slt', start, stop)}{branch}"
        )
        self.lines += entering, f"{top}:"
        yield (index := self.load("i64", counter))
        self.store(following := self.binary("add nsw", index, step), counter)
        self.lines += f"br {self.compare('slt', following, stop)}{branch}", f"{after}:"
