"""Read the text form of graphs and types. Every failure is a ParseError with a position."""

import copyreg
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import attrs
import numpy as np

from normc_ir import ops
from normc_ir.core.errors import DTypeError, NormcError, ParseError
from normc_ir.core.graph import Graph
from normc_ir.core.limits import (
    MAX_NODES,
    MAX_RANK,
    MAX_TEXT,
    check_constant_size,
    check_node_count,
)
from normc_ir.core.node import OPS, Node, constant, placeholder
from normc_ir.core.sizes import Dim, as_dim, factor_of
from normc_ir.core.types import DTYPES, TensorType
from normc_ir.text.printer import FORMAT_VERSION, IMPLIED_PARAMS

Item = TypeVar("Item")

_BLANK = re.compile(r"(?:\s|\ufeff|#[^\r\n]*)*+")
_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*+"|[^\s()\[\]{}:,=*"#]+|.|\Z', re.DOTALL)
_NUMBER = re.compile(r"[-+]?(?:(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?|inf|nan)")
_INTEGER = re.compile(r"[0-9]{1,18}")
_NUMBERED_NAME = re.compile(r"%[0-9]+")


class _Reader:
    """A cursor over tokens. `token` is the next one, or "" at the end."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_TEXT:
            raise ParseError(
                f"text may have at most {MAX_TEXT:,} characters, got {len(text):,}", 1, 1
            )
        self.text = text
        self.token = ""
        self.start = 0
        self.advance()

    def advance(self) -> str:
        token = self.token
        blank = _BLANK.match(self.text, self.start + len(token))
        assert blank
        match = _TOKEN.match(self.text, blank.end())
        assert match
        self.start, self.token = match.start(), match.group()
        return token

    def error(self, message: str, at: int) -> ParseError:
        line_start = self.text.rfind("\n", 0, at) + 1
        return ParseError(message, self.text.count("\n", 0, at) + 1, at - line_start + 1)

    def unexpected(self, wanted: str) -> ParseError:
        found = repr(self.token[:40]) if self.token else "the end of the text"
        return self.error(f"expected {wanted}, got {found}", self.start)

    @contextmanager
    def blaming(self, at: int) -> Iterator[None]:
        """Give a position to the refusals of shape rules and the verifier."""
        try:
            yield
        except ParseError:
            raise
        except NormcError as error:
            raise self.error(str(error), at) from None

    def accept(self, token: str) -> bool:
        return self.token == token and bool(self.advance())

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.unexpected(repr(token))

    def finish(self) -> None:
        if self.token:
            raise self.unexpected("the end of the text")

    def matching(self, pattern: re.Pattern[str], wanted: str) -> str:
        if not pattern.fullmatch(self.token):
            raise self.unexpected(wanted)
        return self.advance()

    def one_of(self, table: dict[str, Item], wanted: str) -> Item:
        if self.token not in table:
            raise self.unexpected(wanted)
        return table[self.advance()]

    def items(self, brackets: str, read: Callable[[], Item], most: int = MAX_NODES) -> list[Item]:
        self.expect(brackets[0])
        items: list[Item] = []
        while not self.accept(brackets[1]):
            if len(items) == most:
                raise self.unexpected(f"at most {most:,} entries")
            items.append(read())
            if self.token != brackets[1] and not self.accept(","):
                raise self.unexpected(f"',' or {brackets[1]!r}")
        return items

    def name(self) -> str:
        if self.token.isidentifier() or _NUMBERED_NAME.fullmatch(self.token):
            return self.advance()
        if not self.token.startswith('"'):
            raise self.unexpected("a name")
        try:
            name = str(json.loads(self.token))
        except ValueError:
            raise self.unexpected("a name in JSON's string syntax") from None
        self.advance()
        return name

    def dim(self) -> Dim:
        start, factors = self.start, list[str]()
        while not factors or self.accept("*"):
            is_symbol = self.token.isidentifier()
            factors.append(self.advance() if is_symbol else self.matching(_INTEGER, "a size"))
        with self.blaming(start):
            return as_dim("*".join(factors))

    def type(self) -> TensorType:
        with self.blaming(self.start):
            dtype = self.one_of(DTYPES, f"a dtype ({', '.join(DTYPES)})")
            return dtype[self.items("[]", self.dim, MAX_RANK)]

    def constant(self, type: TensorType) -> Node:
        def element() -> float:
            if type.dtype.is_float:
                return float(self.matching(_NUMBER, "a number"))
            return self.one_of({"true": True, "false": False}, "true or false")

        if not type.shape:
            return constant(element(), type.dtype)
        check_constant_size(count := factor_of(type.shape.size))
        start, elements = self.start, self.items("[]", element, count)
        try:
            array = np.reshape(elements, type.shape.resolve({}))
        except (KeyError, ValueError):
            raise self.error(f"{len(elements)} elements do not fill {type}", start) from None
        return constant(array, type.dtype)


class _GraphReader(_Reader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.values: dict[str, Node] = {}

    def graph(self) -> Graph:
        self.expect("normc")
        start, version = self.start, int(self.matching(_INTEGER, "a format version"))
        if version != FORMAT_VERSION:
            message = f"this normc reads IR format version {FORMAT_VERSION}, got version {version}"
            raise self.error(message, start)
        start = self.start
        self.expect("graph")
        name = self.name()
        inputs = self.items("()", lambda: self.define(placeholder))
        self.expect("{")
        while not self.accept("return"):
            self.define(self.operation)
        outputs = [self.use()]
        while self.accept(","):
            outputs.append(self.use())
        self.expect("}")
        self.finish()
        with self.blaming(start):
            return Graph(name, inputs, outputs)

    def define(self, build: Callable[[str, TensorType], Node]) -> Node:
        start, name = self.start, self.name()
        if name in self.values:
            raise self.error(f"{name!r} is defined twice", start)
        self.expect(":")
        type = self.type()
        with self.blaming(start):
            check_node_count(len(self.values) + 1)
            node = self.values[name] = build(name, type)
        if node.type != type:
            raise self.error(
                f"{name!r} is declared as {type}, but {node.op} gives {node.type}", start
            )
        return node

    def use(self) -> Node:
        start = self.start
        return self.look_up(self.name(), start)

    def look_up(self, name: str, start: int) -> Node:
        if name not in self.values:
            raise self.error(f"{name!r} is not defined", start)
        return self.values[name]

    def operation(self, name: str, type: TensorType) -> Node:
        self.expect("=")
        if self.token == ops.input_.name:
            raise self.unexpected("an op; inputs belong in the graph's signature")
        op = self.one_of(OPS, "an op")
        inputs: list[Node] = []
        params: dict[str, Any] = {p: getattr(type, p) for p in op.params if p in IMPLIED_PARAMS}
        readers: dict[str, Callable[[], Any]] = {
            "axes": lambda: tuple(
                self.items("[]", lambda: int(self.matching(_INTEGER, "an axis")))
            ),
            "of": self.dim,
            "statistic": self.name,
            "value": lambda: self.constant(type).params["value"],
        }

        def argument() -> None:
            start, word = self.start, self.name()
            if not self.accept("="):
                inputs.append(self.look_up(word, start))
            elif word in op.params and word not in params:
                params[word] = readers[word]()
            else:
                raise self.error(f"{op} takes no further parameter {word!r}", start)

        self.items("()", argument)
        node = op(*inputs, **params)
        return attrs.evolve(node, name=name) if name.isidentifier() else node


def parse(text: str) -> Graph:
    """Read a graph from the text that `str(graph)` gives."""
    if not isinstance(text, str):
        raise DTypeError(f"parse: text must be a str, got {type(text).__name__}")
    return _GraphReader(text).graph()


def parse_type(text: str) -> TensorType:
    """Read a type such as `f32[N, 768]`."""
    reader = _Reader(text)
    result = reader.type()
    reader.finish()
    return result


# A graph is pickled as text, which is versioned and needs no recursion.
copyreg.pickle(Graph, lambda graph: (parse, (str(graph),)))
