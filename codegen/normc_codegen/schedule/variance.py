"""Accurate variance, for every target.

Sum x - pivot and its square. The mean is then the pivot plus a drift, and the variance a difference
that cancels only if the pivot lies far from the mean. If it does, move it there and sum again.

These are plain arithmetic: an emitted file holds a copy and runs it on arrays, and the loops run it
on their expressions.
"""

from collections.abc import Callable, Sequence
from typing import Any

# The first round may cover only a sample. Two more bring any pivot near, and one is to spare.
ROUNDS = 4


def variance_from(drift: Any, mean_square: Any) -> Any:
    """Given the means of x - pivot and of its square."""
    return mean_square - drift * drift


def is_far(drift: Any, variance: Any) -> Any:
    """Whether the mean is so far from the pivot that the rounding of the sums matters."""
    return drift * drift > 4 * variance


def sample_extent(
    extent: Sequence[Any], reduced: Sequence[int], larger: Callable[..., Any] = max
) -> list[Any]:
    """A corner that holds about a 64th of the terms of each statistic."""
    sample, shrink = list(extent), 64
    for axis in reduced:
        sample[axis] = (extent[axis] + (shrink - 1)) // shrink
        shrink = larger(shrink // larger(extent[axis], 1), 1)
    return sample
