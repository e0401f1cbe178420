"""The loop IR as text, which `normc ir --loops` prints and the transforms' tests compare."""

from collections import Counter

from normc_codegen.loops.expressions import Buffer, Const, Element, Expr, Length, Op, Opcode, Var
from normc_codegen.loops.statements import (
    Accumulate,
    Allocate,
    Attempt,
    Body,
    Compound,
    Fail,
    For,
    If,
    Let,
    Parallel,
    Prefetch,
    Program,
    Statement,
    Store,
)
from normc_codegen.names import Namespace


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Var | Buffer, str] = {}
        self.in_scope = Counter[str]()
        self.declared: list[str] = []

    def declare(self, thing: Var | Buffer) -> str:
        hint = Namespace().claim(thing.name)
        self.declared.append(hint)
        self.in_scope[hint] += 1
        self.names[thing] = hint if self.in_scope[hint] == 1 else f"{hint}.{self.in_scope[hint]}"
        return self.names[thing]

    def buffer(self, buffer: Buffer) -> str:
        return f"{self.declare(buffer)}: {buffer.type.name}[{', '.join(map(str, buffer.shape))}]"

    def element(self, x: Element) -> str:
        index = [self.expression(i) for i in x.index]
        if x.lanes > 1:
            live = f"{self.expression(x.live)} of " if x.live else ""
            index[x.along] += f" :+ {live}{x.lanes}"
        name = self.names.get(x.buffer.memory, x.buffer.name)
        return f"{name}[{', '.join(index)}]" if index else name

    def expression(self, x: Expr, nested: bool = False) -> str:
        match x:
            case Var():
                return self.names.get(x, x.name)
            case Const():
                return repr(x.value)
            case Length():
                return str(x.dim)
            case Element():
                return self.element(x)
        assert isinstance(x, Op)
        name = x.type.name if x.code is Opcode.convert else x.code.value
        if name[0].isalpha():
            return f"{name}({', '.join(map(self.expression, x.arguments))})"
        text = f" {name} ".join(self.expression(argument, True) for argument in x.arguments)
        return f"({text})" if nested else text

    def simple(self, statement: Statement) -> str:
        text = self.expression
        match statement:
            case Let(target=target, value=value):
                spelled = text(value)
                name = self.declare(target) if isinstance(target, Var) else text(target)
                return f"{name} = {spelled}"
            case Allocate(buffer=buffer, merge=merge, reuses=reuses):
                start = f", a {merge.name} of nothing" if merge else ""
                return self.buffer(buffer) + (f" in {self.names[reuses]}" if reuses else start)
            case Store(target=target, value=value):
                return (
                    f"{text(target)} <- {text(value)}"
                    + " past the cache" * statement.bypasses_cache
                )
            case Accumulate(target=target, merge=merge, value=value):
                return f"{text(target)} {merge.name.replace('sum', '+')}= {text(value)}"
            case Prefetch(target=target, beyond=beyond):
                return f"prefetch {text(target)}" + f" + {beyond} bytes" * bool(beyond)
        assert isinstance(statement, Fail)
        return f"fail {statement.reason.name}"

    def header(self, statement: Compound) -> str:
        text = self.expression
        match statement:
            case For(variable=variable, start=start, stop=stop, step=step):
                ends = [text(start), text(stop), text(step)][: 2 if text(step) == "1" else 3]
                return f"for {self.declare(variable)} in {statement.kind.value}({', '.join(ends)})"
            case If(condition=condition):
                return f"if {'rarely ' * statement.is_rare}{text(condition)}"
            case Parallel(block=block, count=count):
                return f"for {self.declare(block)} in parallel({text(count)})"
        return "attempt" if isinstance(statement, Attempt) else "sweep"

    def nested(self, header: str, body: Body, depth: int, known: int) -> None:
        """Afterwards only the first `known` names are still in scope."""
        self.lines.append(f"{'  ' * depth}{header}:")
        self.body(body, depth + 1)
        self.in_scope.subtract(self.declared[known:])
        del self.declared[known:]

    def body(self, body: Body, depth: int) -> None:
        for statement in body:
            known = len(self.declared)
            if isinstance(statement, Compound):
                self.nested(self.header(statement), statement.body, depth, known)
            else:
                self.lines.append("  " * depth + self.simple(statement))
            if isinstance(statement, Attempt):
                self.nested("in doubt", statement.fallback, depth, known)


def to_text(program: Program) -> str:
    printer = _Printer()
    parameters = [*map(printer.buffer, program.arrays), *program.symbols]
    printer.nested(
        f"loops {Namespace().claim(program.name)}({', '.join(parameters)})", program.body, 0, 0
    )
    return "\n".join(printer.lines)
