"""Seeded, random, well-typed graphs over every op, dtype and kind of size."""

import random

import numpy as np

import normc as nc

DIMS = [1, 2, 3, 4, 6, 6, 12, "N", "N", "M"]
UNARY = [
    nc.negative, nc.square, nc.abs, nc.tanh, nc.sigmoid, nc.sign, nc.stop_gradient,
    lambda x: nc.sqrt(x * x + 0.5),
    lambda x: nc.rsqrt(abs(x) + 1),
    lambda x: nc.log(abs(x) + 0.25),
    lambda x: nc.exp(nc.clip(x, -3, 3)),
    lambda x: x**3,
    lambda x: (abs(x) + 1) ** -1.5,
    lambda x: 0.3 * x - 2,
    lambda x: x / 7,
    lambda x: nc.maximum(x, 0),
    lambda x: x * (x.size + 1) / (x.size + 2),
]  # fmt: skip
BINARY = [
    nc.add, nc.subtract, nc.multiply, nc.multiply, nc.multiply, nc.maximum, nc.minimum,
    lambda a, b: a / (b * b + 1),
    lambda a, b: (abs(a) + 1) ** nc.tanh(b),
    lambda a, b: nc.clip(a, b - 1, b + 0.5),
    lambda a, b: nc.where(a > b, a, 0.5 * b),
    lambda a, b: nc.where((a <= 0.5) & ~(b == 0) | (a != a), b, 1),
    lambda a, b: nc.where(a < b, 1.5, -2.0).astype(a.dtype) * b,
    lambda a, b: a * (b >= 0),
]  # fmt: skip


class _Program:
    def __init__(self, rng, dtypes, casts):
        self.rng, self.dtypes, self.casts = rng, dtypes, casts

    def axes(self, x):
        return tuple(self.rng.sample(range(x.ndim), self.rng.randint(min(x.ndim, 1), x.ndim)))

    def unary(self, x, pool):
        return self.rng.choice(UNARY)(x)

    def binary(self, x, pool):
        pair = [x, self.rng.choice(pool)]
        self.rng.shuffle(pair)
        return self.rng.choice(BINARY)(*pair)

    def with_constant(self, x, pool):
        if not x.ndim or type(x.shape[-1]) is not int:
            return x + 1
        table = np.array([self.rng.uniform(-2, 2) for _ in range(x.shape[-1])], x.dtype)
        return self.rng.choice([nc.add, nc.multiply])(x, table)

    def reduce(self, x, pool):
        function = self.rng.choice([nc.sum, nc.sum, nc.mean, nc.mean, nc.max, nc.min, nc.var])
        return function(x, self.axes(x), keepdims=self.rng.random() < 0.7)

    def center(self, x, pool):
        return x - x.mean(self.axes(x), keepdims=True)

    def norm(self, x, pool):
        function = self.rng.choice([nc.layer_norm, nc.rms_norm, nc.l2_normalize])
        return function(x, eps=0.01, axis=self.axes(x))

    def transpose(self, x, pool):
        return x.transpose(self.rng.sample(range(x.ndim), x.ndim))

    def reshape(self, x, pool):
        dims = list(x.shape)
        axis = self.rng.randrange(len(dims) + 1)
        kind = self.rng.choice(["merge", "split", "split", "insert", "shuffle"])
        if kind == "merge" and axis + 1 < len(dims):
            dims[axis : axis + 2] = [dims[axis] * dims[axis + 1]]
        elif kind == "split" and axis < len(dims):
            dims[axis : axis + 1] = self.rng.choice([[-1, 2], [2, -1], [3, -1]])
        elif kind == "shuffle":
            self.rng.shuffle(dims)
        else:
            dims.insert(axis, 1)
        return x.reshape(dims)

    def matmul(self, x, pool):
        other = self.rng.choice(pool)
        if x.ndim and type(x.shape[-1]) is int and self.rng.random() < 0.5:
            other = np.array(
                [[self.rng.uniform(-1, 1) for _ in range(3)] for _ in range(x.shape[-1])], x.dtype
            )
        elif other.ndim > 1:
            other = other.swapaxes(-1, -2)
        return x @ other

    def broadcast(self, x, pool):
        return nc.broadcast_to(x, (self.rng.choice([2, 3]), *x.shape))

    def cast(self, x, pool):
        return x.astype(self.rng.choice(self.dtypes)) if self.casts else x

    def run(self, inputs, steps):
        moves = [self.unary] * 3 + [self.binary] * 8 + [self.reduce] * 3 + [self.reshape] * 2
        moves += [
            self.matmul,
            self.center,
            self.norm,
            self.transpose,
            self.broadcast,
            self.cast,
            self.with_constant,
        ]
        pool = [x for x in inputs if x.dtype != bool]
        pool += [nc.where(mask, pool[0], 0) for mask in inputs if mask.dtype == bool]
        for _ in range(steps):
            try:
                result = self.rng.choice(moves)(self.rng.choice(pool[-4:]), pool)
            except nc.ShapeError:
                continue
            size = result.node.shape.size
            if (
                result.ndim <= 4
                and len(getattr(size, "symbols", ())) <= 2
                and getattr(size, "factor", size) < 2000
            ):
                pool.append(result)
        outputs = [pool[-1], *self.rng.choices(pool, k=self.rng.choice([0, 0, 1, 2]))]
        return outputs + [pool[-1] > 0.1] * (self.rng.random() < 0.1)


def random_graph(
    seed, dtypes=(nc.f32,) * 5 + (nc.f64, nc.f16, nc.bf16), casts=True, long_axis=None
):
    rng = random.Random(seed)
    shape = rng.choices(DIMS, k=rng.choice([1, 2, 2, 3, 3, 4]))
    if long_axis:
        shape[rng.choice([-1, -1, rng.randrange(len(shape))])] = long_axis
    dtype = rng.choice(dtypes)
    types = [dtype[shape]]
    for _ in range(rng.randint(0, 3)):
        related = [rng.choice([dim, dim, 1]) for dim in shape[rng.randint(0, len(shape)) :]]
        types.append(rng.choice([dtype] * 6 + [rng.choice(dtypes), nc.bool_])[related])

    def program(*x):
        return _Program(rng, dtypes, casts).run(x, rng.randint(1, 16))

    return nc.trace(program, *types)
