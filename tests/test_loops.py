"""The loop IR: each transform in its text, and the verifier."""

import itertools
import random
import textwrap

import attrs
import pytest

import normc as nc
from normc.cli import main
from normc_codegen.loops import transforms
from normc_codegen.loops.expressions import Buffer, Element, Length, Type, length
from normc_codegen.loops.inequalities import Linear, assume, proves, unknown
from normc_codegen.loops.lowering import lower
from normc_codegen.loops.statements import Allocate, For, Let, Store
from normc_codegen.loops.text import to_text
from normc_codegen.loops.traversal import find, rewrite, rewrite_expressions
from normc_codegen.loops.verifier import VerifierError, verify
from normc_codegen.schedule.scheduler import schedule
from normc_codegen.schedule.storage import Arrangement
from normc_ir.core.sizes import as_dim


def shares(x):
    return x / x.sum(-1, keepdims=True)


def column_sums(x):
    return x.sum(0)


def plain_loops(graph, *arrangements):
    planned = schedule(graph, arrangements, strips=True)
    arrays = planned.inputs + planned.outputs
    passes = [attrs.evolve(pass_, care=None) for pass_ in planned.plans[0].passes]  # for brevity
    return lower(planned, passes, arrays)


def loops(program, *shape):
    return plain_loops(nc.trace(program, nc.f32[shape]))


def assert_has(program, expected):
    """The program is safe, and its text has these lines, at any depth."""
    verify(program)
    text, expected = to_text(program) + "\n", textwrap.dedent(expected).strip("\n")
    assert any(f"\n{textwrap.indent(expected, '  ' * n)}\n" in text for n in range(9)), text


def test_plain_loops():
    assert_has(
        loops(shares, 100, 64),
        """
        for block in parallel(1):
          for i0 in rows(0, 100):
            x_sum: f32[]
            sweep:
              x_sum.2: f32[], a sum of nothing
              for i1 in lanes(0, 64):
                x.2 = x[i0, i1]
                x_sum.2 += x.2
              x_sum <- x_sum.2
            inverse_x_sum: f32[]
            sweep:
              x_sum.2 = x_sum
              inverse_x_sum.2 = 1.0 / x_sum.2
              inverse_x_sum <- inverse_x_sum.2
            sweep:
              inverse_x_sum.2 = inverse_x_sum
              for i1 in lanes(0, 64):
                x.2 = x[i0, i1]
                scaled_x = x.2 * inverse_x_sum.2
                y[i0, i1] <- scaled_x
        """,
    )


def test_a_block_notes_its_doubts():
    planned = schedule(nc.trace(shares, nc.f32[100, 64]), strips=True)
    program = lower(planned, planned.plans[0].passes, planned.inputs + planned.outputs)
    assert_has(program, "sure: bool[100]\nin_doubt: bool[]\nin_doubt <- False\nattempt:")
    assert_has(program, "in doubt:\n  for i0 in range(0, 100):\n    if not(sure[i0]):")


def test_tiling():
    assert_has(
        transforms.tile_rows(loops(shares, 100, 64)),
        """
        for tile in rows(0, 100, 32):
          x_sum: f32[32]
          inverse_x_sum: f32[32]
          sweep:
            for i0 in range(0, min(32, 100 - tile)):
              i0.2 = tile + i0
              x_sum.2: f32[], a sum of nothing
              for i1 in lanes(0, 64):
                x.2 = x[i0.2, i1]
                x_sum.2 += x.2
              x_sum[i0] <- x_sum.2
          sweep:
            for i0 in lanes(0, min(32, 100 - tile)):
              i0.2 = tile + i0
              x_sum.2 = x_sum[i0]
              inverse_x_sum.2 = 1.0 / x_sum.2
              inverse_x_sum[i0] <- inverse_x_sum.2
        """,
    )
    long_rows = loops(shares, 100, 640)
    assert transforms.tile_rows(long_rows).body == long_rows.body


def test_reading_ahead():
    program = transforms.read_ahead(loops(shares, 100, 64))
    assert_has(program, "x_sum: f32[]\nfor i0 in range(0, 1):\n  sweep:")
    assert_has(
        program,
        """
        sweep:
          inverse_x_sum.2 = inverse_x_sum
          ahead = min(i0 + 1, 99)
          x_sum.2: f32[], a sum of nothing
          for i1 in lanes(0, 64):
            x.2 = x[i0, i1]
            scaled_x = x.2 * inverse_x_sum.2
            x.3 = x[ahead, i1]
            y[i0, i1] <- scaled_x
            x_sum.2 += x.3
          x_sum <- x_sum.2
        """,
    )


def test_prefetching():
    program = transforms.prefetch(loops(shares, 100, 64))
    assert_has(program, "prefetch x[i0, i1] + 4096 bytes\nx.2 = x[i0, i1]\nx_sum.2 += x.2")
    assert to_text(program).count("prefetch") == 1
    sliced = plain_loops(nc.trace(shares, nc.f32[100, 64]), Arrangement(gaps=((0, None),)))
    assert_has(transforms.prefetch(sliced), "prefetch x[i0 + 16, i1]")
    assert "prefetch" not in to_text(transforms.prefetch(loops(nc.negative, 100, 64)))


def test_jamming():
    program = loops(column_sums, 100, 40)
    assert_has(program, "for i0 in range(0, 100):\n  for i1 in lanes(0, 40):")
    assert_has(
        transforms.jam_rows(program),
        """
        for top in range(0, 100, 16):
          for i1 in lanes(0, 40):
            x_sum_so_far.2: f32[], a sum of nothing
            for i0 in range(0, min(16, 100 - top)):
              i0.2 = top + i0
              x.2 = x[i0.2, i1]
              x_sum_so_far.2 += x.2
            x_sum_so_far[i1] += x_sum_so_far.2
        """,
    )


def test_summing_in_runs():
    assert_has(
        transforms.sum_in_runs(loops(column_sums, 100, 40), 128),
        """
        for run in range(0, 100, 64):
          x_sum_so_far_run: f32[40]
          sweep:
            for column in lanes(0, 40):
              x_sum_so_far_run[column] <- 0.0
          for i0 in range(0, min(64, 100 - run)):
            i0.2 = run + i0
            for i1 in lanes(0, 40):
              x.2 = x[i0.2, i1]
              x_sum_so_far_run[i1] += x.2
          sweep:
            for column in lanes(0, 40):
              x_sum_so_far[column] += x_sum_so_far_run[column]
        """,
    )


def test_joining():
    program = plain_loops(nc.trace(nc.group_norm, nc.f32[2, 50, 60], 20, channel_axis=-1))
    assert_has(program, "for i2 in range(0, 20):\n  for i3 in lanes(0, 3):")
    assert_has(
        transforms.join_loops(program), "for i2_i3 in lanes(0, 60):\n  x.2 = x[i0, i1, i2_i3]"
    )


def test_vectorizing():
    assert_has(
        transforms.vectorize(loops(column_sums, 37), 128),
        """
        x_sum.2: f32[32]
        x_sum.2[0 :+ 32] <- 0.0
        for i0 in range(0, 6, 32):
          x.2 = x[i0 :+ 32]
          x_sum.2[0 :+ 32] <- x_sum.2[0 :+ 32] + x.2
        sweep:
          i0 = 32
          x.2 = x[i0 :+ 5 of 8]
          x_sum.2[0 :+ 8] <- where(first_lanes(5), x_sum.2[0 :+ 8] + x.2, x_sum.2[0 :+ 8])
        x_sum <- lane_sum(x_sum.2[0 :+ 32])
        """,
    )


def test_bypassing_the_cache():
    program = transforms.bypass_cache(transforms.vectorize(loops(shares, 100, 70), 128))
    assert_has(program, "y[i0, i1 :+ 32] <- scaled_x past the cache")
    assert_has(program, "y[i0, i1 :+ 6 of 8] <- scaled_x")


def test_reusing_scratch():
    def chain(x):
        for _ in range(12):
            x = shares(nc.tanh(x))
        return x

    rows = [
        s
        for s in find(Allocate, transforms.reuse_scratch(loops(chain, 9, 640)).body)
        if s.buffer.shape
    ]
    assert (len(rows), sum(not s.reuses for s in rows)) == (11, 2)


def test_the_command_prints_the_loops(capsys):
    assert main(["ir", "layer_norm", "x=f32[N,768]", "--loops"]) == 0
    assert capsys.readouterr().out.startswith(
        "loops layer_norm(x: f32[N, 768], y: f32[N, 768], N):"
    )


# The verifier


def changed(program, old, new):
    return attrs.evolve(program, body=rewrite(program.body, lambda s: new if s is old else None))


@pytest.mark.parametrize("program", [nc.layer_norm, nc.instance_norm, nc.batch_norm_train_stats])
def test_no_store_may_move_by_one(program):
    """Every array is written from end to end, so either way some index leaves it."""
    program = transforms.optimize(plain_loops(nc.vjp(nc.trace(program, nc.f32["N", "C", 70]))), 128)
    stores = [s for s in find(Store, program.body) if s.target.buffer.base]
    assert stores
    for store, shift in itertools.product(stores, [-1, 1]):
        index = (store.target.index[0] + shift, *store.target.index[1:])
        moved = attrs.evolve(store, target=attrs.evolve(store.target, index=index))
        with pytest.raises(VerifierError, match="is in range"):
            verify(changed(program, store, [moved]))


@pytest.mark.parametrize("rows", [100, "N"])
@pytest.mark.parametrize("end", ["start", "stop"])
def test_no_loop_may_take_one_more_step(rows, end):
    program = loops(shares, rows, 64)
    for loop in find(For, program.body):
        longer = attrs.evolve(loop, **{end: getattr(loop, end) + (1 if end == "stop" else -1)})
        with pytest.raises(VerifierError, match="is in range"):
            verify(changed(program, loop, [longer]))


def test_a_tiles_scratch_may_not_be_indexed_by_the_row():
    program = transforms.tile_rows(loops(shares, "N", 64))
    row = next(
        let.target for let in find(Let, program.body) if getattr(let.target, "name", 0) == "i0"
    )

    def by_row(x):
        return x.buffer.at(row) if isinstance(x, Element) and x.buffer.shape == (32,) else x

    with pytest.raises(VerifierError, match="index 0 of x_sum is in range"):
        verify(attrs.evolve(program, body=rewrite_expressions(program.body, by_row)))


def test_names_types_and_divisors_are_checked():
    program = loops(shares, "N", 64)
    for statement in find(Let, program.body)[:-1] + find(Allocate, program.body):
        with pytest.raises(VerifierError, match="cannot prove"):
            verify(changed(program, statement, []))
    store = find(Store, program.body)[-1]
    with pytest.raises(VerifierError, match="y is given a value of its type"):
        verify(changed(program, store, [attrs.evolve(store, value=store.value.to(Type.f64))]))
    view = Buffer("y", Type.f32, (as_dim("N"), 65), base=store.target.buffer.base)
    with pytest.raises(VerifierError, match="y fits its base"):
        verify(changed(program, store, [attrs.evolve(store, target=view.at(*store.target.index))]))
    share = Let(Length(Type.i64, 1, as_dim("share")), 64 // length(as_dim("N")))
    with pytest.raises(VerifierError, match="not by zero"):
        verify(attrs.evolve(program, body=(share,)))


@pytest.mark.parametrize(
    "name", ["tile_rows", "read_ahead", "jam_rows", "prefetch", "vectorize", "reuse_scratch"]
)
def test_a_faulty_transform_never_reaches_machine_code(name, monkeypatch):
    def faulty(program, **options):
        loop = find(For, program.body)[-1]
        return changed(program, loop, [attrs.evolve(loop, stop=loop.stop + 64)])

    monkeypatch.setattr(transforms, name, faulty)
    with pytest.raises(VerifierError):
        nc.compile(nc.trace(shares, nc.f32[2, 64]), "native")([[1] * 64] * 2)


@pytest.mark.parametrize("seed", range(20))
def test_only_what_is_true_is_proved(seed):
    """Against a search of every point, with some goal proved so that the test can fail."""
    rng, unknowns, proved = random.Random(seed), [unknown() for _ in range(3)], 0

    def random_form():
        factors = [rng.randint(-2, 2) for _ in range(3)], rng.randint(0, 12)
        terms = (x * factor for x, factor in zip(unknowns, factors[0], strict=True))
        return factors, sum(terms, Linear(factors[1]))

    def holds(factors, point):
        return sum(map(int.__mul__, factors[0], point)) + factors[1] >= 0

    facts = [random_form() for _ in range(3)]
    assume(*(x + 3 for x in unknowns), *(x * -1 + 3 for x in unknowns), *(f for _, f in facts))
    points = itertools.product(range(-3, 4), repeat=3)
    points = [point for point in points if all(holds(factors, point) for factors, _ in facts)]
    for factors, goal in (random_form() for _ in range(200)):
        if proves(goal):
            proved += 1
            assert all(holds(factors, point) for point in points)
    assert proved
