"""Trace a function for a call, unless an earlier trace provably still holds."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import attrs

from normc.jit.captures import Captures, Guard
from normc.jit.sharing import Dissected, Recent, dissect
from normc.jit.signatures import Fixed, Signature
from normc.tracing.trace import name_of, record_call
from normc_ir.core.errors import TraceError

# The names of a call's positional arguments, and its keywords, each with its name.
Layout = tuple[tuple[str, ...], tuple[tuple[str, str], ...]]


class Trace(NamedTuple):
    graph: Dissected
    needs_exact_integers: bool
    guard: Guard
    is_repeatable: bool  # while the guard holds; if not, every call must be traced


@attrs.define
class _State:
    """What the function reads at some time, and the traces that were made then."""

    guard: Guard
    is_visible: bool  # whether the guard sees all of it
    may_be_written: bool
    traces: Recent[Hashable, Trace | None] = attrs.Factory(Recent)  # None: it needs more numbers

    @property
    def holds(self) -> bool:
        return self.guard is None or self.guard()


class Traces:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._states = Recent[Hashable, _State]()  # by the fixed arguments
        self._only_reads = False

    def find(self, layout: Layout, signatures: Sequence[Signature], runs_once: bool) -> Trace:
        """The trace for the first of `signatures` that has one. The last has no symbols.

        With `runs_once`, no trial with symbols may draw a random number or advance a counter.
        """
        exact = signatures[-1]
        key = tuple((name, x) for name, x in exact if isinstance(x, Fixed))
        fixed = {name: x.value for name, x in key}
        if key in self._states and not self._states[key].holds:
            self._states.pop(key, None)
        state = self._states.fetch(key, lambda: self._snapshot(fixed))

        def trace(signature: Signature) -> Trace:
            return self._trace(layout, signature, state, fixed)

        def attempt(signature: Signature) -> Trace | None:
            with contextlib.suppress(Exception):  # a real fault shows again with numbers
                return trace(signature)
            return None

        if runs_once and (not state.is_visible or (state.may_be_written and not self._only_reads)):
            first = trace(exact)
            if not (state.is_visible and state.holds):
                return first
            self._only_reads, state.traces[layout, exact] = True, first
        known = state.traces if state.is_visible else Recent()
        for signature in signatures:
            make = functools.partial(trace if signature == exact else attempt, signature)
            if found := known.fetch((layout, signature), make):
                return found
        raise AssertionError("the last signature has a trace, or raises")

    def _snapshot(self, fixed: dict[str, Any]) -> _State:
        captures = Captures(self._function, fixed)
        guard = captures.guard() if captures.is_complete else None
        return _State(guard, captures.is_complete, captures.may_be_written)

    def _trace(
        self, layout: Layout, signature: Signature, state: _State, fixed: dict[str, Any]
    ) -> Trace:
        values = {name: x.value if isinstance(x, Fixed) else x for name, x in signature}
        args = tuple(values[name] for name in layout[0])
        kwargs = {keyword: values[name] for keyword, name in layout[1]}
        graph, needs_exact_integers, shows_symbol = record_call(self._function, (args, kwargs))
        if shows_symbol:
            raise TraceError(f"{name_of(self._function)} needs its sizes as numbers")
        if Captures(self._function, fixed).holds_traced_value:
            raise TraceError(
                f"{name_of(self._function)} stores a traced value outside itself, which a kernel "
                "cannot do: return the value instead"
            )
        return Trace(dissect(graph), needs_exact_integers, state.guard, state.is_visible)
