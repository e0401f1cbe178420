"""A small, seeded slice of the campaign."""

import pytest

from campaign import check_graph, check_program, check_text


@pytest.mark.parametrize("seed", [*range(200), 19253])
def test_random_graphs(seed):
    check_graph(seed)


@pytest.mark.parametrize("seed", [*range(100), 445, 1195, 18458])
def test_random_graphs_in_machine_code(seed):
    check_graph(seed, "native")


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_at_real_sizes(seed, target):
    check_program(seed, target)


@pytest.mark.parametrize("seed", range(100, 112))
def test_random_graphs_and_programs_on_each_processor(seed, processor):
    check_graph(seed, "native")
    check_program(seed, "native")


@pytest.mark.parametrize("seed", range(0, 500, 10))
def test_damaged_text(seed):
    check_text(seed)
