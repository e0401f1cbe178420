"""The numbers that tune the compiler, each with its reason. None changes what a program means.

Sizes are in elements unless their name says bytes.
"""

import contextlib
import functools
import math
import os
from pathlib import Path
from typing import NamedTuple

from normc_ir.core.errors import ArgumentError

# The schedule

TYPICAL_SIZE = 64  # what a symbolic size is taken to be, where sizes must be compared
ROW_LIMIT = 131072  # the most that stays whole, so that L2 holds it; a longer row is cut as well
UNCUT = 4096  # not worth cutting into blocks
STRIP = 64  # the shortest stretch of memory that a block may have: four cache lines of float32
STRIP_LIMIT = 3 * 2**17  # the most in one strip; read again from L3, it still beats a second pass
FEWEST_STRIPS = 4  # of a last axis that is cut into them, or its short last one would cost too much
RUN = 4096  # the most terms that a vectorized float32 sum takes, before its rounding builds up

# The NumPy target

# Of one array. Each NumPy call costs about a microsecond, which outweighs a smaller, faster cache.
BLOCK_BYTES = 3 * 2**19
ALL_BLOCKS_BYTES = 3 * 2**20  # of all a block's arrays; a redo in float64 takes twice this
FORTRAN_BLOCKS = 8  # times as large are those of a matrix in Fortran's order
TYPICAL_ARRAYS = 3  # in a block
TILED_BROADCAST = 256  # up to here a row that repeats is faster if many copies are taken at once
TINY_ROW = 32  # below this, any sum along rows is slower than one down the columns
UNBUFFERED_ROW = 384  # from here NumPy broadcasts faster in place than through its buffer
UNBUFFERED_BLOCK = 16384  # in a smaller one, saying so costs more than it gains
TURNED_ROW = 48  # up to here a maximum is faster on a transposed copy

# Loops

# Two registers of AVX-512, so that a sum does not wait for its own last addition. Other processors
# get half of this, and two such vectors for each sum.
WIDEST_VECTOR_BYTES = 128
NARROWEST = 4  # lanes in a vector
SHORT_VECTOR_BYTES = 32  # for a call whose symbolic last axis fits in this, as float32
STRIP_VECTORS = 2  # side by side where the lanes are rows, so that a strip is whole cache lines
COLUMN_RUN = 64  # the most terms that one lane of a float32 sum takes down a column
LANE_RUN = 128  # the same along a row, where each lane's rounding is its own
JAMMED = 16  # rows that are added up in registers before their total is touched
TILE = 3072  # each sweep covers this much of short rows before the next begins
TILED_ROW = 200  # the longest row that goes in tiles
JOINED_BELOW = 32  # a last axis shorter than this hardly fills a vector
ALIGNED_ROWS = range(65, 2**14 + 1)  # the parameters that are worth copying to a cache line
KEPT_ROW = 8192  # the longest row that is kept only to spare the fastest cache
WORTH_KEEPING = 24  # instructions, above which a large value is kept rather than computed again
COSTS = {"exp": 16, "log": 16, "tanh": 24, "power": 64, "sqrt": 4, "divide": 4}  # instructions
GATHER_COST = 32  # of loading a vector whose elements lie apart
SHUFFLED_STRIDE = 4  # up to here a vector's elements are picked from a wider load
PREFETCH_BYTES = 4096  # ahead of a load
BYPASS_BYTES = 48 * 2**20  # a call that moves more would push its own results out of any cache

# Blocks and threads

SHARED_FROM = 2**15  # less work costs more to hand to a thread than to do
SMALLEST_BLOCK = 2**15  # where there are more than two; each has its start and end to pay for
LARGEST_BLOCK = 2**19  # which bounds a block's scratch, and the cost of a redo
BLOCKS = 16  # between those limits, so that threads finish together
MOST_PARTS = 64  # of a total, which one thread merges
TERMS_PER_PART = 64  # in each element of a part, so that merging is a small share of the work
SPINS = 10_000  # how long an idle thread stays awake: a few hundred microseconds
WORTH_WAKING = 2**19  # waking a thread costs its caller about as long as a fifth of this takes
BUSY_NANOSECONDS = 200_000  # a smaller call wakes threads only if the last one was this recent
SPINS_PER_YIELD = 64  # between offers of its core to other threads
HOLD_THE_GIL_BELOW = 4096  # so little work is over sooner than the GIL can change hands

# Machine code

STACK_BYTES = 2**15  # of scratch in one function; the rest is on the heap
LONGEST_FUNCTION = 400  # statements; LLVM's time grows faster than a function does

# Results

POOLED_BYTES = 2**20  # a result of this size starts at a page, in memory that is reused
SPARE_BYTES = 2**26  # of freed results that are held for reuse
SPARES = 16  # the most of those
MAPPED_BYTES = range(2**25, 2**28 + 1)  # larger ones are held only until Linux wants the memory
MAPPED_SPARES = 4


class Processor(NamedTuple):
    """What machine code is built for, in LLVM's words."""

    triple: str
    name: str
    features: str  # such as "+avx2,-avx512f"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return WIDEST_VECTOR_BYTES // (1 if self.has("avx512f") else 2)


def cpu_quota(root: Path = Path("/")) -> float:
    """How many cores' time the control groups of this process allow it."""
    quota, mounts = math.inf, root / "sys/fs/cgroup"
    with contextlib.suppress(OSError):  # only Linux has them
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            own = Path(path.lstrip("/"))
            for group in own, *own.parents:
                with contextlib.suppress(OSError, ValueError):  # this group sets no limit
                    text = " ".join((mounts / controllers / group / n).read_text() for n in names)
                    allowed, period = map(int, text.split())
                    quota = min(quota, allowed / period if allowed > 0 else math.inf)
    return quota


_cpu_quota = functools.cache(cpu_quota)


def thread_count() -> int:
    """The most threads that may work on one call."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1, _cpu_quota()]
    if own := os.environ.get("NORMC_NUM_THREADS", "").strip():
        if not (own.isdecimal() and int(own)):
            raise ArgumentError(f"NORMC_NUM_THREADS must be a positive integer, got {own!r}")
        limits.append(int(own))
    elif (shared := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()).isdecimal():
        limits.append(int(shared) or math.inf)
    return max(int(min(limits)), 1)
