"""Small tools for writing Python source: expressions and wrapped lines."""

import math
import re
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
            else repr(value).replace("e+", "e")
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
    if len(head + joined + tail) <= room or len(head) > room:  # `fitted` breaks a long head
        return [head + joined + tail]
    pieces = [f"{argument}, " for argument in arguments[:-1]] + list(arguments[-1:])
    return [head, *indent(_filled(pieces, room - 4)), tail]


def _filled(pieces: Iterable[str], room: int) -> list[str]:
    lines = [""]
    for piece in pieces:
        if lines[-1] and len((lines[-1] + piece).rstrip()) > room:
            lines.append("")
        lines[-1] += piece
    return [line.rstrip() for line in lines]


_STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_STATEMENT = re.compile(r"(return |raise |(?:if|for .*? in) |[^=(]*? [-+*/]?= )?(.*?)(:?)")


def _split(text: str, separator: str) -> list[str]:
    """The pieces of `text`, each of which ends at a match that is in no bracket and no string."""
    pieces, depth, start = [], 0, 0
    for match in re.finditer(rf"{_STRING}|([(\[])|([)\]])|({separator})", text):
        depth += bool(match[1]) - bool(match[2])
        if match[3] and not depth:
            pieces.append(text[start : match.end()])
            start = match.end()
    return [*pieces, text[start:]]


def _broken(text: str, room: int) -> list[str]:
    """An expression within brackets as lines, broken where it binds most loosely."""
    if len(text) <= room:
        return [text]
    for separator in ", ", " (?=(?:and|or|if|else|for) )", " (?=[-+&|<>] )", " (?=[*/=!<>]=? )":
        if (pieces := _split(text, separator))[1:]:
            return [line for part in _filled(pieces, room) for line in _broken(part, room)]
    if bracketed := re.fullmatch(r"([^(\[\"']*[(\[])(.*)([)\]],?)", text):
        opening, inside, closing = bracketed.groups()
        return [opening, *indent(_broken(inside, room - 4)), closing]
    if text[0] == '"' and "\\" not in text:
        words = re.findall(r"\S+ ?", text[1 : text.rindex('"')])
        lines = [f'"{line} "' for line in _filled(words, room - 4)]
        return [*lines[:-1], lines[-1][:-2] + text[text.rindex('"') :]]
    return [text]


def fitted(lines: Iterable[str]) -> list[str]:
    """Break any statement that is still too long, and any long line within brackets."""
    result, depth = [], 0
    for line in lines:
        code = re.sub(rf"({_STRING})|  # .*", lambda match: match[1] or "", line)
        bare = re.sub(_STRING, "", code)
        opened = sum(map(bare.count, "([")) - sum(map(bare.count, ")]"))
        levels = (len(code) - len(code.lstrip())) // 4
        room = LINE_LENGTH - 4 * levels
        targets = re.fullmatch(r"([\w, ]+) = (.*)", code.lstrip())
        if len(code) <= LINE_LENGTH:
            result.append(line if len(line) <= LINE_LENGTH else code)
        elif targets and not depth and len(targets[1]) > room - 30 and ", " in targets[1]:
            bare_value = (
                targets[2][1:-1]
                if targets[2][0] == "(" and not _split(targets[2], " ")[1:]
                else targets[2]
            )
            names, value = (indent(_broken(text, room - 4)) for text in (targets[1], bare_value))
            result += indent(["(", *names, ") = (", *value, ")"], levels)
        elif depth:
            result += indent(_broken(code.lstrip(), room), levels)
        else:
            match = _STATEMENT.fullmatch(code.lstrip())
            assert match
            head, text, colon = match.groups("")
            called = re.fullmatch(r"([\w.]*)\((.*)\)", text) if not _split(text, " ")[1:] else None
            if called and len(head + called[1]) < room:
                head, text = head + called[1], called[2]
            result += indent([f"{head}(", *indent(_broken(text, room - 4)), f"){colon}"], levels)
        depth += opened
    return result
