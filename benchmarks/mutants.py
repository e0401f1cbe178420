"""How many wrong kernels `nc.check` catches.

    python benchmarks/mutants.py --per-program 100

Each mutant is an emitted NumPy file with one change to its syntax tree. It counts as wrong if it
breaks the accuracy contract on the inputs below, which share no code with those of `check`.
"""

import argparse
import ast
import collections
import contextlib
import copy
import itertools
import random
import signal
import sys

import numpy as np

import custom_norms
import normc as nc
from normc_ir.interpreter import evaluate

# The programs


def masked_layer_norm(x, valid, gamma):
    count = np.maximum(valid.astype(x.dtype).sum(-1, keepdims=True), 1)
    centered = np.where(valid, x - np.where(valid, x, 0).sum(-1, keepdims=True) / count, 0)
    return centered / np.sqrt((centered**2).sum(-1, keepdims=True) / count + 1e-5) * gamma


def masked_column_rms(x, valid):
    kept = np.where(valid[:, None], x, 0)
    return kept / np.sqrt((kept**2).mean(0) + 1e-6)


def add_rms_norm(x, residual, gamma, eps):
    h = x + residual
    return h, h / np.sqrt(np.mean(h * h, axis=-1, keepdims=True) + eps) * (1 + gamma)


def rounded_rms_norm(x, gamma):
    return nc.rms_norm(x).astype(np.float16).astype(np.float32) * gamma


def clipped_with_small_output(x):
    return np.clip(nc.layer_norm(x), -5, 5), 1e-6 * x.var(-1)


def programs():
    def custom(formula):
        return nc.trace(lambda x, gamma: formula(np, x, gamma), rows, width)

    def typed(program, dtype, *shapes, **options):
        return nc.trace(program, *(dtype[shape] for shape in shapes), **options)

    rows, width, images = nc.f32["N", 96], nc.f32[96], ("N", 6, "H", 5)
    layer = nc.trace(nc.layer_norm, rows, width, width, eps=nc.f32[()])
    batch = typed(nc.batch_norm_train_stats, nc.f32, images, 6, 6)
    masked = nc.trace(masked_layer_norm, rows, nc.bool_["N", 96], width)
    return {
        "layer": layer,
        "layer, any width": typed(nc.layer_norm, nc.f32, ("N", "D"), "D"),
        "layer, f64": typed(nc.layer_norm, nc.f64, ("N", 40), 40, 40),
        "rms, f16": typed(nc.rms_norm, nc.f16, ("N", 768), 768),
        "rms, bf16": typed(nc.rms_norm, nc.bf16, ("N", 64), 64),
        "l2, literal sizes": typed(nc.l2_normalize, nc.f32, (12, 50)),
        "group": nc.trace(lambda x, g: nc.group_norm(x, 2, g), nc.f32[images], nc.f32[6]),
        "instance, literal sizes": typed(nc.instance_norm, nc.f32, (4, 3, 9, 9), 3, 3),
        "batch": batch,
        "batch eval": typed(nc.batch_norm_eval, nc.f32, ("N", 24), 24, 24, 24, 24),
        "add + rms": nc.trace(add_rms_norm, rows, rows, width, nc.f32[()]),
        "inner cast": nc.trace(rounded_rms_norm, rows, width),
        "small output": nc.trace(clipped_with_small_output, rows),
        "l1": custom(custom_norms.l1_layer),
        "min-max": custom(custom_norms.min_max),
        "column max": custom(custom_norms.column_max),
        "log softmax": custom(custom_norms.log_softmax),
        "masked layer": masked,
        "masked column": nc.trace(masked_column_rms, rows, nc.bool_["N"]),
        "layer vjp": nc.vjp(layer),
        "rms jvp": nc.jvp(nc.trace(nc.rms_norm, rows, width)),
        "batch vjp": nc.vjp(typed(nc.batch_norm_train, nc.f32, ("N", 24), 24, 24)),
        "masked vjp": nc.vjp(masked),
    }


# The mutations

_SWAPS = [
    (ast.Add, ast.Sub), (ast.Mult, ast.Div), (ast.FloorDiv, ast.Mod), (ast.And, ast.Or),
    (ast.Lt, ast.GtE), (ast.Gt, ast.LtE), (ast.Lt, ast.LtE), (ast.Gt, ast.GtE),
    (ast.Eq, ast.NotEq), (ast.Is, ast.IsNot), (ast.BitAnd, ast.BitOr),
    ("add", "subtract"), ("multiply", "divide"), ("maximum", "minimum"), ("max", "min"),
    ("sqrt", "square"), ("exp", "expm1"), ("log", "log1p"), ("sum", "mean"), ("any", "all"),
    ("zeros", "ones"), ("float64", "float32"), ("float32", "float16"), ("float16", "float32"),
]  # fmt: skip


def _counterparts(thing):
    return list(dict.fromkeys(pair[1 - pair.index(thing)] for pair in _SWAPS if thing in pair))


def _with(node, **fields):
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _other_constants(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):  # sizes, axes and thresholds
        return [value + 1, value - 1] + [value * 2] * (value > 1)
    return [value * 1.01, value * 10, 0.0] if isinstance(value, float) and value else []


def _replacements(node):
    """Every node that could take the place of this one."""
    match node:
        case ast.Constant(value):
            yield from map(ast.Constant, _other_constants(value))
        case ast.BinOp(left, op, right):
            yield from (left, right)
            yield from (_with(node, op=other()) for other in _counterparts(type(op)))
        case ast.BoolOp(op, values):
            yield from values
            yield from (_with(node, op=other()) for other in _counterparts(type(op)))
        case ast.UnaryOp(_, operand):
            yield operand
        case ast.Compare(_, [op, *others]):
            yield from (_with(node, ops=[other(), *others]) for other in _counterparts(type(op)))
        case ast.Attribute(_, name):
            yield from (_with(node, attr=other) for other in _counterparts(name))
        case ast.Call(function, arguments):
            yield from (x for x in arguments[:1] if not isinstance(x, ast.Starred))
            if isinstance(function, ast.Attribute) and ast.unparse(function.value) != "np":
                yield function.value
            if len(arguments) > 1:
                yield _with(node, args=[arguments[1], arguments[0], *arguments[2:]])
        case ast.If() | ast.IfExp() | ast.While():
            yield _with(node, test=ast.Constant(False))
            yield from [_with(node, test=ast.Constant(True))] * (not isinstance(node, ast.While))
        case ast.For(_, steps):
            for kept in "1:", ":-1", ":2":
                skipping = ast.parse(f"[*({ast.unparse(steps)})][{kept}]", mode="eval").body
                yield _with(node, iter=skipping)
        case ast.AugAssign(target, op, value):
            yield from (ast.Pass(), ast.Assign([target], value, lineno=node.lineno))
            yield from (_with(node, op=other()) for other in _counterparts(type(op)))
        case ast.Assign() | ast.Expr(ast.Call()):
            yield ast.Pass()


def mutations(tree, lines):
    """Each possible change to these lines, as (node, replacement)."""
    nodes = (node for node in ast.walk(tree) if getattr(node, "lineno", None) in lines)
    return [(node, other) for node in nodes for other in _replacements(node)]


def chosen(changes, count, lines, repeats, seed):
    """A line that many files share is tried that much less often in each of them."""
    rng = random.Random(seed)

    def turn(change):
        return rng.expovariate(1 / repeats[lines[change[0].lineno - 1]])

    return sorted(changes, key=turn)[:count]


def mutated(tree, node, replacement):
    return ast.unparse(copy.deepcopy(tree, {id(node): replacement}))


def load(source, name):
    namespace = {}
    exec(compile(source, "<mutant>", "exec"), namespace)
    return namespace[name]


# Which mutants are wrong

_LENGTHS = 1, 2, 7, 33, 100, 257, 1000, 5000, 20_000, 150_000
_MOST_ELEMENTS = 1_500_000


def _numbers(shape, rng):
    """A spread and a mean from many decades, for the whole array or for each leading index."""
    values = [rng.standard_normal, rng.random, lambda shape: rng.standard_t(1.5, shape)]
    x = np.asarray(values[rng.integers(3)](shape))
    per = shape[:1] + (1,) * (len(shape) - 1) if rng.random() < 0.3 else ()
    if rng.random() < 0.15:
        x = np.round(x)
    if rng.random() < 0.3:
        x = x + rng.choice([-1, 1], per) * 10 ** rng.uniform(0, 7, per)
    if rng.random() < 0.5:
        x = x * 10 ** rng.uniform(*[(-7, 4), (-32, 30)][int(rng.random() < 0.3)], per)
    if rng.random() < 0.1:
        x = np.where(rng.random(shape) < 2 / x.size, rng.choice([np.nan, np.inf, -np.inf]), x)
    return x


def _random_inputs(graph, most_elements, rng):
    symbols = [source.symbol for source in graph.size_sources]
    while True:
        sizes = {symbol: int(rng.choice(_LENGTHS)) for symbol in symbols}
        shapes = [node.shape.resolve(sizes) for node in graph.inputs]
        if max(map(np.prod, shapes)) <= most_elements:
            break
    arrays = []
    for node, shape in zip(graph.inputs, shapes, strict=True):
        if not node.dtype.is_float:
            x = rng.random(shape) < rng.choice([0.005, 0.5, 0.9])
        elif node.name == "eps":
            x = 10 ** rng.uniform(-12, 0)
        else:
            x = _numbers(shape, rng) if not arrays or rng.random() < 0.3 else rng.normal(size=shape)
        arrays.append(np.asarray(x).astype(node.dtype.dtype))
    return arrays


def _results(function, arrays):
    results = function(*(x.copy() for x in arrays))
    return results if isinstance(results, tuple) else (results,)


def _bits(results):
    return [(y.dtype, y.shape, y.tobytes()) for y in results]


def _is_within(share, results, expected):
    """Whether no error exceeds this share of the limit in docs/numerics.md, restated here."""
    for y, (dtype, exact, limit, last_place) in zip(results, expected, strict=True):
        if (y.dtype, y.shape) != (dtype, exact.shape):
            return False
        is_close = np.abs(y.astype(float) - exact) <= share * limit + last_place
        if not is_close.all():
            overflows = ~np.isfinite(exact.astype(dtype)) & ~np.isfinite(y)
            if not np.all(is_close | overflows):
                return False
    return True


def _expected(graph, arrays):
    for node, exact in zip(graph.outputs, evaluate(graph, arrays, graph.outputs), strict=True):
        size = np.nan_to_num(np.abs(exact), posinf=0)
        limit = (1e-12 if node.dtype == nc.f64 else 1e-5) * (min(size.mean(), 1) + size) + 1.2e-38
        last_place = {nc.f16: 2**-10 * size + 2**-24, nc.bf16: 2**-7 * size}.get(node.dtype, 0)
        yield node.dtype.dtype, exact, limit, last_place


class Judge:
    """Keeps the inputs on which the right kernel uses at most a quarter of the allowed error.

    On those, conditioning excuses nothing. One input in eight may be as large as several blocks.
    """

    def __init__(self, kernel, count, seed):
        rng, right = np.random.default_rng([seed, 1]), load(kernel.source, kernel.name)
        self.cases, self.lines = [], set()
        for index in range(count):
            arrays = _random_inputs(kernel.graph, 10_000 if index % 8 else _MOST_ELEMENTS, rng)
            expected = list(_expected(kernel.graph, arrays))
            with self._recording_lines():
                results = _results(right, arrays)
            if _is_within(0.25, results, expected):
                self.cases.append((arrays, _bits(results), expected))
        self.cases.sort(key=lambda case: case[0][0].size)

    @contextlib.contextmanager
    def _recording_lines(self):
        """A change to a line that never runs is not worth trying."""

        def record(frame, event, argument):
            if frame.f_code.co_filename != "<mutant>":
                return None
            self.lines.add(frame.f_lineno)
            return record

        previous = sys.gettrace()
        sys.settrace(record)
        try:
            yield
        finally:
            sys.settrace(previous)

    def verdict(self, function):
        try:
            for arrays, right_bits, expected in self.cases:
                results = _results(function, arrays)
                if _bits(results) != right_bits and not _is_within(1, results, expected):
                    return "wrong"
        except Exception:
            return "raises"
        return "harmless"


# The measurement


class _Endless(BaseException):
    """Not an Exception, so that neither a mutant nor `check` swallows it."""


def _limited(function, seconds=1):
    """`function`, stopped once a call has used this much processor time."""

    def stop(number, frame):
        raise _Endless

    def call(*arrays):
        previous = signal.signal(signal.SIGVTALRM, stop)
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        try:
            return function(*arrays)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, previous)

    return call


def outcome(source, kernel, judge):
    """The judge's verdict on a mutant, and whether `check` fails it, if it should."""
    function = _limited(load(source, kernel.name))
    try:
        verdict = judge.verdict(function)
        return verdict, verdict != "harmless" and not nc.check(function, against=kernel).ok
    except _Endless:
        return "endless", False


@np.errstate(all="ignore")
def measure(kernel, repeats, mutants, inputs, seed):
    """Count the outcomes for a random choice of mutants, and print those that were missed."""
    assert (report := nc.check(kernel)).ok, report
    judge, tree = Judge(kernel, inputs, seed), ast.parse(kernel.source)
    changes, counts = mutations(tree, judge.lines), collections.Counter()
    lines = kernel.source.splitlines()
    for node, replacement in chosen(changes, mutants, lines, repeats, seed):
        verdict, is_caught = outcome(mutated(tree, node, replacement), kernel, judge)
        counts.update([verdict] + [f"{verdict}, caught"] * is_caught)
        if verdict in ("wrong", "raises") and not is_caught:
            before, after = (ast.unparse(x).partition("\n")[0] for x in (node, replacement))
            print(f"  missed in line {node.lineno}: {before}  ->  {after}")
    return counts


def measure_all(graphs, mutants, inputs, seed):
    kernels = {name: nc.compile(graph) for name, graph in graphs.items()}
    files = (set(kernel.source.splitlines()) for kernel in kernels.values())
    repeats, total = collections.Counter(itertools.chain(*files)), collections.Counter()
    for index, (name, kernel) in enumerate(kernels.items()):
        counts = measure(kernel, repeats, mutants, inputs, 1000 * seed + index)
        print(f"{name}: {summary(counts)}", flush=True)
        total += counts
    return total


def summary(counts):
    shares = (f"{counts[f'{v}, caught']} of {counts[v]} {v}" for v in ("wrong", "raises"))
    others = (f"{counts[v]} {v}" for v in ("harmless", "endless"))
    return f"caught {' and '.join(shares)}; {', '.join(others)}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--per-program", type=int, default=100, help="mutants; default: 100")
    parser.add_argument("--inputs", type=int, default=240, help="per program; default: 240")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    total = measure_all(programs(), options.per_program, options.inputs, options.seed)
    caught = total["wrong, caught"] + total["raises, caught"]
    print(f"in all: {summary(total)}")
    print(f"share caught: {caught / max(total['wrong'] + total['raises'], 1):.1%}")


if __name__ == "__main__":
    main()
