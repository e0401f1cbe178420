"""The time to a first result, each in a new process, and the memory that dropped kernels leave."""

import gc
import resource
import statistics
import subprocess
import sys
import time

import numpy as np

import normc as nc


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def first_built_in():
    x, gamma = normal(600, 640), normal(640)
    return lambda: nc.layer_norm(x, gamma, gamma)


def further(program, *arguments, **options):
    first_built_in()()
    return lambda: program(*arguments, **options)


def chained_norms(count):
    def chain(x, c):
        for _ in range(count):
            x = nc.layer_norm(x + x * x * c)
        return x

    return lambda: nc.jit(chain)(normal(100, 256), normal(256) / 10)


def sinkhorn_gradient(steps):
    def loss(x, weights):
        x = np.exp(x)
        for _ in range(steps):
            x = x / x.sum(-1, keepdims=True)
            x = x / x.sum(-2, keepdims=True)
        return (x * weights).sum()

    return lambda: nc.grad(loss, "x")(normal(500, 4, 4), normal(500, 4, 4))


def many_outputs(count):
    arrays = [normal(40, 64)] * count
    return lambda: nc.jit(lambda *arrays: [nc.rms_norm(x) for x in arrays])(*arrays)


def long_formula(count):
    def formula(x):
        for _ in range(count):
            x = np.tanh(x * 1.5) + 0.25
        return x

    return lambda: nc.jit(formula)(normal(40, 64))


CALLS = {
    "`nc.layer_norm`, the first call of all": first_built_in,
    "Then `rms_norm`": lambda: further(nc.rms_norm, normal(600, 640), normal(640)),
    "Then `group_norm`": lambda: further(nc.group_norm, normal(2, 64, 32, 32), 8, normal(64)),
    "Then `batch_norm_train`": lambda: further(nc.batch_norm_train, normal(3000, 384), normal(384)),
    "Then `group_norm`, channels last": lambda: further(
        nc.group_norm, normal(2, 64, 64, 320), 32, normal(320), channel_axis=-1
    ),
    "40 chained norms": lambda: chained_norms(40),
    "400 chained norms": lambda: chained_norms(400),
    "The gradient of 16 Sinkhorn steps": lambda: sinkhorn_gradient(16),
    "The same of 160 steps": lambda: sinkhorn_gradient(160),
    "30 inputs and outputs": lambda: many_outputs(30),
    "300 inputs and outputs": lambda: many_outputs(300),
    "A formula of 100 `tanh`": lambda: long_formula(100),
    "A formula of 1,000 `tanh`": lambda: long_formula(1000),
}


def megabytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize() / 1e6


def dropped_kernels():
    x = normal(4, 64)
    for number in range(1, 1101):
        nc.compile(nc.trace(nc.layer_norm, nc.f32["N", 64], eps=number * 1e-6), "native")(x)
        if number in (100, 1100):
            gc.collect()
            print(f"After {number:,} dropped kernels: {megabytes():.1f} MB")


def measure(title):
    call, before = CALLS[title](), megabytes()
    start = time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3 - before)


def main():
    print("| First result | Seconds | Peak memory added, MB |\n| --- | ---: | ---: |")
    for title in CALLS:
        runs = [subprocess.check_output([sys.executable, __file__, title]) for _ in range(3)]
        columns = zip(*(map(float, run.split()) for run in runs), strict=True)
        print(
            "| {} | {:.2f} | {:.0f} |".format(title, *map(statistics.median, columns)), flush=True
        )
    dropped_kernels()


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
