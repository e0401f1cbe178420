"""A small, seeded slice of the campaign."""

import pytest

from campaign import check_graph, check_text


@pytest.mark.parametrize("seed", [*range(200), 19253])
def test_random_graphs(seed):
    check_graph(seed)


@pytest.mark.parametrize("seed", [*range(14), 445])
def test_random_graphs_in_numba(seed):
    check_graph(seed, "numba")


@pytest.mark.parametrize("seed", range(0, 500, 10))
def test_damaged_text(seed):
    check_text(seed)
