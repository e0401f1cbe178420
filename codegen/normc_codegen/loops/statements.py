"""The statements of the loop IR. A variable or a buffer is known to the end of its body."""

from __future__ import annotations

import enum
from typing import TypeAlias

import attrs

from normc_codegen.loops.expressions import Buffer, Element, Expr, Length, Var, whole
from normc_codegen.schedule.values import Merge

Body: TypeAlias = tuple["Statement", ...]


class Kind(enum.Enum):
    """What a loop's iterations are to the transforms."""

    PLAIN = "range"
    ROWS = "rows"  # independent but for `Accumulate`, and each made of several sweeps
    LANES = "lanes"  # independent in the same way, and meant to run a vector at a time


class Failure(enum.IntEnum):
    """Why a program stopped. It returns 0 if it did not."""

    IN_DOUBT = 1  # an attempt needs a fallback that the program was built without
    NO_MEMORY = 2
    BAD_EPS = 4


@attrs.frozen(eq=False)
class Statement:
    pass


@attrs.frozen(eq=False)
class Let(Statement):
    """A `Length` as the target defines a symbol. All of those open the program."""

    target: Var | Length
    value: Expr


@attrs.frozen(eq=False)
class Allocate(Statement):
    """With `merge` it makes an accumulator: a total of no terms, for one `Accumulate` to add to."""

    buffer: Buffer
    merge: Merge | None = None
    reuses: Buffer | None = None  # the memory of an earlier buffer that is no longer needed
    keeps_order: bool = True  # whether a sum's last bits matter, and so its order must be fixed


@attrs.frozen(eq=False)
class Store(Statement):
    target: Element
    value: Expr
    bypasses_cache: bool = False


@attrs.frozen(eq=False)
class Accumulate(Statement):
    """Merges a term into the target, which may be wider. The order of the terms is free."""

    target: Element
    merge: Merge
    value: Expr


@attrs.frozen(eq=False)
class Prefetch(Statement):
    """Asks for the memory `beyond` bytes past an element. Neither need exist."""

    target: Element
    beyond: int


@attrs.frozen(eq=False)
class Fail(Statement):
    reason: Failure


@attrs.frozen(eq=False)
class Compound(Statement):
    body: Body


@attrs.frozen(eq=False)
class Sweep(Compound):
    """One loop nest with its own variables. Sweeps meet only in buffers."""


@attrs.frozen(eq=False)
class For(Compound):
    """Loops along the same axis have variables of the same name."""

    variable: Var
    start: Expr
    stop: Expr
    kind: Kind = Kind.PLAIN
    step: Expr = attrs.Factory(lambda: whole(1))


@attrs.frozen(eq=False)
class If(Compound):
    """Within a loop over lanes, it runs for every lane if it must for one."""

    condition: Expr
    is_rare: bool = False


@attrs.frozen(eq=False)
class Parallel(Compound):
    """Runs its body for each block below `count`, in any order and on any threads."""

    block: Var
    count: Expr


@attrs.frozen(eq=False)
class Attempt(Compound):
    """Runs its body, and then the fallback if that left it `in_doubt`. Each has its own scratch."""

    fallback: Body
    in_doubt: Expr


@attrs.frozen(eq=False)
class Program:
    """A call gives the address of each of `arrays`, and the value of each of `symbols`."""

    name: str
    arrays: tuple[Buffer, ...]
    symbols: tuple[str, ...]
    body: Body
