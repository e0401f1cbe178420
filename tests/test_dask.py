import dask
import dask.array as da
import numpy as np
import pytest
from dask.distributed import Client, LocalCluster

import normc as nc
from catalog import CATALOG
from normc.checking.samples import sample_inputs
from normc_codegen.schedule.independence import independent_symbols
from random_graphs import random_graph
from support import as_tuple, assert_accurate, double, normal, on, standardized
from test_numerics import hard_data


@pytest.mark.parametrize("chunks", [1, 2, -1])
@pytest.mark.parametrize("name", CATALOG)
def test_any_chunking(name, chunks):
    entry = CATALOG[name]
    inputs = entry.inputs()
    lazy = [da.from_array(x, chunks) if i % 2 == 0 else x for i, x in enumerate(inputs)]
    results = as_tuple(
        nc.jit(entry.program)(**dict(zip(entry.shapes, lazy, strict=True)), **entry.options or {})
    )
    assert all(isinstance(y, da.Array) for y in results)
    computed = dask.compute(*results, scheduler="sync")
    for lazy, got, expected in zip(
        results, computed, as_tuple(entry.formula(*map(double, inputs))), strict=True
    ):
        assert (lazy.shape, lazy.dtype, got.dtype) == (got.shape, np.float32, np.float32)
        assert_accurate(got, expected)


def test_a_program_sees_an_integer_dtype():
    program = nc.jit(lambda u: u / 255 if u.dtype == np.uint8 else u)
    assert (
        program(da.full((4, 2), 255, dtype=np.uint8, chunks=2)).compute().tolist() == [[1, 1]] * 4
    )


def test_nothing_is_computed_early_and_chunks_are_kept():
    def explode(block):
        raise AssertionError

    x = da.zeros((8, 6, 4), chunks=(2, 6, 2)).map_blocks(explode, meta=np.empty((0, 0, 0)))
    assert nc.layer_norm(x, axis=1).chunks == nc.batch_norm_train(x).chunks == x.chunks
    with pytest.raises(nc.ShapeError, match="gamma must have shape"):
        nc.layer_norm(x, np.ones(5))
    with pytest.raises(nc.ShapeError, match="known sizes"):
        nc.layer_norm(x[x[:, 0, 0] > 0])


@pytest.mark.parametrize("chunks", [(7, 2), ((0, 100, 0, 200), (3,))])
def test_batch_norm_of_hard_data(chunks):
    wide = normal(300, 3, dtype=np.float64) + 1e12
    for x in (
        *hard_data(300, 3).values(),
        wide,
        normal(300, 3).astype(np.float16),
        np.arange(900).reshape(300, 3),
    ):
        y = nc.batch_norm_train(da.from_array(x, chunks)).compute(scheduler="sync")
        assert_accurate(y, standardized(double(x), 0))


def test_independent_axes_really_are():
    found = 0
    for seed in range(400):
        graph = random_graph(seed, [nc.f64])
        for symbol in independent_symbols(graph):
            found += 1
            inputs = sample_inputs(graph, {"N": 4, "M": 4}, np.random.default_rng(seed))

            def tail(arrays, nodes, symbol=symbol):
                return [
                    x[tuple(slice(1 if n == symbol else 0, None) for n in node.shape)]
                    for x, node in zip(arrays, nodes, strict=True)
                ]

            whole = tail(as_tuple(nc.interpret(graph, *inputs)), graph.outputs)
            for got, expected in zip(
                as_tuple(nc.interpret(graph, *tail(inputs, graph.inputs))), whole, strict=True
            ):
                np.testing.assert_allclose(got, expected, atol=1e-9, err_msg=str(seed))
    assert found > 30


def test_on_two_worker_processes():
    x, gamma = normal(64, 6, 10) + np.float32(1e4), normal(10)
    lazy = da.from_array(x, (10, 4, 5))
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster):
        layer, batch = dask.compute(
            on("native", nc.layer_norm)(lazy, gamma), nc.batch_norm_train(lazy)
        )
    assert_accurate(layer, standardized(double(x), -1) * double(gamma))
    assert_accurate(batch, standardized(double(x), (0, 2)))
