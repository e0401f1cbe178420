"""Put passes in order, and fuse those that can share a trip over memory."""

import bisect
from collections import defaultdict

from normc_codegen.schedule.axes import without
from normc_codegen.schedule.plan import Pass, Write
from normc_codegen.schedule.storage import (
    Storage,
)
from normc_codegen.schedule.values import (
    Load,
    Value,
)
from normc_ir.core.graph import walk


def _roots(pass_: Pass) -> list[Value]:
    return [write.value for write in pass_.writes]


def _turns(passes: list[Pass]) -> dict[Pass, int]:
    """Run each pass as late as it can go without adding a trip.

    Passes then fuse, and outputs are written last, which lets them overwrite inputs. A
    settling pass's pivot is always read together with its drift, so it needs no entry of its own.
    """
    writer: dict[Storage, Pass] = {}
    earliest: dict[Value, int] = {}
    turn: dict[Pass, int] = {}
    fresh: dict[Pass, list[Value]] = {}  # the values that no earlier pass has
    occupied = defaultdict(set)
    for pass_ in passes:
        fresh[pass_] = [
            v for v in walk(_roots(pass_), stop=earliest.__contains__) if v not in earliest
        ]
        for value in fresh[pass_]:
            source = writer.get(value.view.storage) if isinstance(value, Load) else None
            waits = max((earliest[operand] for operand in value.inputs), default=0)
            earliest[value] = turn[source] + 1 if source else waits
        turn[pass_] = max(earliest[value] for value in _roots(pass_))
        writer.update((write.view.storage, pass_) for write in pass_.writes)
        if not pass_.stands_alone:
            occupied[pass_.cut].add(turn[pass_])

    choices = {cut: sorted(turns) for cut, turns in occupied.items()}
    latest: dict[Value | Pass, int] = defaultdict(lambda: len(passes))
    for pass_ in reversed(passes):
        if not pass_.stands_alone:
            turn[pass_] = choices[pass_.cut][bisect.bisect(choices[pass_.cut], latest[pass_]) - 1]
        for value in _roots(pass_):
            latest[value] = min(latest[value], turn[pass_])
        for value in reversed(fresh[pass_]):
            for operand in value.inputs:
                latest[operand] = min(latest[operand], latest[value])
            if isinstance(value, Load) and (source := writer.get(value.view.storage)):
                latest[source] = min(latest[source], latest[value] - 1)
    return turn


def _fuse(passes: list[Pass]) -> list[Pass]:
    """Join the passes that touch the same blocks of data."""
    leader = list(range(len(passes)))

    def find(index: int) -> int:
        while leader[index] != index:
            leader[index] = leader[leader[index]]
            index = leader[index]
        return index

    first_user: dict[Value, int] = {}
    for index, pass_ in enumerate(passes):
        for value in walk(_roots(pass_), stop=first_user.__contains__):
            first = first_user.setdefault(value, index)
            if value.axes and not without(pass_.cut, value.axes):
                leader[find(index)] = find(first)
    groups: dict[int, list[Write]] = defaultdict(list)
    for index, pass_ in enumerate(passes):
        groups[find(index)] += pass_.writes
    # Totals come first: their scratch is then free again before the outputs are built.
    return [
        Pass(
            passes[0].cut,
            tuple(sorted(writes, key=lambda w: not w.accumulates)),
            passes[0].settling,
        )
        for writes in groups.values()
    ]


def order_passes(passes: list[Pass]) -> tuple[Pass, ...]:
    """`passes` has each temporary's writer before its readers."""
    turn = _turns(passes)
    peers: dict[tuple[int, object], list[Pass]] = defaultdict(list)
    for pass_ in sorted(passes, key=turn.__getitem__):
        peers[turn[pass_], pass_ if pass_.stands_alone else pass_.cut].append(pass_)
    return tuple(fused for group in peers.values() for fused in _fuse(group))
