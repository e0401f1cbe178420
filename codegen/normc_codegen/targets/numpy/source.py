"""Small tools for writing Python source: expressions and wrapped lines."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

LINE_LENGTH = 100


class Expression(NamedTuple):
    text: str
    precedence: int = 9  # an atom

    def at_least(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"

    @property
    def atom(self) -> str:
        return self.at_least(9)


_PRECEDENCE = {
    "<": 1,
    "<=": 1,
    "==": 1,
    "!=": 1,
    "|": 2,
    "&": 3,
    "+": 4,
    "-": 4,
    "*": 5,
    "/": 5,
    "@": 5,
}
_UNARY = 6


def operator(symbol: str, *operands: Expression) -> Expression:
    """Parenthesise just enough to keep the order of evaluation."""
    if len(operands) == 1:
        return Expression(symbol + operands[0].at_least(_UNARY + 1), _UNARY)
    level, (left, right) = _PRECEDENCE[symbol], operands
    if level == 1 and left.text[0] in "-0123456789" and " " not in left.text:
        symbol, left, right = symbol.replace("<", ">"), right, left  # x > 0 reads better than 0 < x
    chains = level == 1  # a < b == c would mean something else
    return Expression(
        f"{left.at_least(level + chains)} {symbol} {right.at_least(level + 1)}", level
    )


def call(function: str, *arguments: Expression | str) -> Expression:
    texts = (argument if isinstance(argument, str) else argument.text for argument in arguments)
    return Expression(f"{function}({', '.join(texts)})")


def number(value: float) -> Expression:
    """A literal that reads back exactly. Whole numbers drop their point."""
    if isinstance(value, bool):
        return Expression(f"np.{value}_")
    if not math.isfinite(value):
        text = repr(value).replace("inf", "np.inf").replace("nan", "np.nan")
    else:
        text = (
            repr(value).removesuffix(".0")
            if 0 < abs(value) < 2**24 or repr(value) == "0.0"
            else repr(value)
        )
    return Expression(text, _UNARY if text.startswith("-") else 9)


def string(text: str) -> str:
    """A string literal, in double quotes where that needs no further escapes."""
    literal = repr(text)
    return f'"{literal[1:-1]}"' if literal[0] == "'" and '"' not in text else literal


def tuple_of(items: Iterable[str]) -> str:
    items = list(items)
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def indent(lines: Iterable[str], levels: int = 1) -> list[str]:
    return ["    " * levels + line if line else line for line in lines]


def wrapped(
    head: str, arguments: Sequence[str], tail: str = "", depth: int = 1, brackets: str = "()"
) -> list[str]:
    """`head(arguments)tail`, over several lines if it is too long at this depth of indentation."""
    room, joined = LINE_LENGTH - 4 * depth, ", ".join(arguments)
    head, tail = head + brackets[0], brackets[1] + tail
    if len(head + joined + tail) <= room:
        return [head + joined + tail]
    body = [joined] if len(joined) + 4 <= room else [f"{argument}," for argument in arguments]
    return [head, *indent(body), tail]
