"""Scheduling, step 3b: put jobs in order, and join those that can share a sweep over memory."""

import bisect
from collections import defaultdict

from normc_codegen.schedule.axes import without
from normc_codegen.schedule.plan import Pass, Storage, Value, Write
from normc_ir.core.graph import walk


def _roots(job: Pass) -> list[Value]:
    return [write.value for write in job.writes]


def _levels(jobs: list[Pass]) -> dict[Pass, int]:
    """Run each job as late as it can go without adding a pass.

    Jobs then share sweeps, and outputs are written last, which lets them overwrite inputs. A
    settling job's pivot is always read together with its drift, so it needs no entry of its own.
    """
    writer: dict[Storage, Pass] = {}
    earliest: dict[Value, int] = {}
    level: dict[Pass, int] = {}
    fresh: dict[Pass, list[Value]] = {}  # the values that no earlier job has
    occupied = defaultdict(set)
    for job in jobs:
        fresh[job] = [v for v in walk(_roots(job), stop=earliest.__contains__) if v not in earliest]
        for value in fresh[job]:
            source = writer.get(value.detail.storage) if value.op == "load" else None
            waits = max((earliest[operand] for operand in value.inputs), default=0)
            earliest[value] = level[source] + 1 if source else waits
        level[job] = max(earliest[value] for value in _roots(job))
        writer.update((write.view.storage, job) for write in job.writes)
        if not job.stands_alone:
            occupied[job.cut].add(level[job])

    choices = {cut: sorted(levels) for cut, levels in occupied.items()}
    latest: dict[Value | Pass, int] = defaultdict(lambda: len(jobs))
    for job in reversed(jobs):
        if not job.stands_alone:
            level[job] = choices[job.cut][bisect.bisect(choices[job.cut], latest[job]) - 1]
        for value in _roots(job):
            latest[value] = min(latest[value], level[job])
        for value in reversed(fresh[job]):
            for operand in value.inputs:
                latest[operand] = min(latest[operand], latest[value])
            if value.op == "load" and (source := writer.get(value.detail.storage)):
                latest[source] = min(latest[source], latest[value] - 1)
    return level


def _fuse(jobs: list[Pass]) -> list[Pass]:
    """Join the jobs that touch the same blocks of data."""
    leader = list(range(len(jobs)))

    def find(index: int) -> int:
        while leader[index] != index:
            leader[index] = leader[leader[index]]
            index = leader[index]
        return index

    first_user: dict[Value, int] = {}
    for index, job in enumerate(jobs):
        for value in walk(_roots(job), stop=first_user.__contains__):
            first = first_user.setdefault(value, index)
            if value.axes and not without(job.cut, value.axes):
                leader[find(index)] = find(first)
    groups: dict[int, list[Write]] = defaultdict(list)
    for index, job in enumerate(jobs):
        groups[find(index)] += job.writes
    # Totals come first: their scratch is then free again before the outputs are built.
    return [
        Pass(jobs[0].cut, tuple(sorted(writes, key=lambda w: not w.accumulates)), jobs[0].settling)
        for writes in groups.values()
    ]


def order_passes(jobs: list[Pass]) -> tuple[Pass, ...]:
    """`jobs` has each temporary's writer before its readers."""
    level = _levels(jobs)
    peers: dict[tuple[int, object], list[Pass]] = defaultdict(list)
    for job in sorted(jobs, key=level.__getitem__):
        peers[level[job], job if job.stands_alone else job.cut].append(job)
    return tuple(step for group in peers.values() for step in _fuse(group))
