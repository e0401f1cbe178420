"""Prove that a sum of unknown integers is not negative, from what is known of each.

Unknowns are ordered, and each is bounded by earlier ones. A proof replaces the latest unknown by
one of its bounds, until only a number is left.
"""

from __future__ import annotations

import itertools

import attrs

_DEEPEST = 16
_ages = itertools.count()


@attrs.define(eq=False)
class Unknown:
    facts: list[Linear] = attrs.Factory(list)  # each is at least 0, and has no later unknown
    one_of: tuple[Linear, ...] = ()  # it equals one of these, if there are any
    age: int = attrs.Factory(_ages.__next__)


class Linear:
    """A constant, plus a multiple of each of some unknowns."""

    __slots__ = ("constant", "terms")

    def __init__(self, constant: int, terms: dict[Unknown, int] | None = None) -> None:
        self.constant, self.terms = constant, terms or {}

    def plus(self, other: Linear, times: int) -> Linear:
        terms = dict(self.terms)
        for unknown, factor in other.terms.items():
            terms[unknown] = terms.get(unknown, 0) + times * factor
            if not terms[unknown]:
                del terms[unknown]
        return Linear(self.constant + times * other.constant, terms)

    def __add__(self, other: Linear | int) -> Linear:
        return (
            Linear(self.constant + other, self.terms)
            if isinstance(other, int)
            else self.plus(other, 1)
        )

    def __sub__(self, other: Linear | int) -> Linear:
        return self + -other if isinstance(other, int) else self.plus(other, -1)

    def __mul__(self, factor: int) -> Linear:
        return self if factor == 1 else Linear(0).plus(self, factor)

    @property
    def key(self) -> object:
        return self.constant, frozenset(self.terms.items())

    @property
    def latest(self) -> Unknown:
        return max(self.terms, key=lambda unknown: unknown.age)


def unknown(*one_of: Linear) -> Linear:
    return Linear(0, {Unknown(one_of=one_of): 1})


def assume(*facts: Linear) -> None:
    """That each is at least 0."""
    for fact in facts:
        if fact.terms:
            fact.latest.facts.append(fact)


def retract(fact: Linear) -> None:
    if fact.terms:
        fact.latest.facts.remove(fact)


def proves(goal: Linear, depth: int = _DEEPEST) -> bool:
    """Whether the goal is certain to be at least 0."""
    if not goal.terms or not depth:
        return not goal.terms and goal.constant >= 0
    latest = goal.latest
    factor = goal.terms[latest]
    for fact in reversed(latest.facts):
        own = fact.terms[latest]
        if own * factor > 0 and proves((goal * abs(own)).plus(fact, -abs(factor)), depth - 1):
            return True
    rest = goal - Linear(0, {latest: factor})
    cases = (rest.plus(case, factor) for case in latest.one_of)
    return bool(latest.one_of) and all(proves(case, depth - 1) for case in cases)
