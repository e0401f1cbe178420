"""Certify a local Lipschitz constant of Linear, LayerNorm, tanh, Linear."""

import numpy as np
from matplotlib.figure import Figure

import normc as nc
from normc.bounds import Box

INPUTS, WIDTH, OUTPUTS = 8, 32, 4
rng = np.random.default_rng(0)
first = rng.standard_normal((INPUTS, WIDTH)) / INPUTS**0.5
second = rng.standard_normal((WIDTH, OUTPUTS)) / WIDTH**0.5
center = rng.standard_normal(INPUTS)


def network(x):
    return np.tanh(nc.layer_norm(x @ first)) @ second


def certified(graph, radius):
    """In the maximum norm: the largest sum of a row of the Jacobian's magnitudes."""
    box = Box.around(np.tile(center, (INPUTS, 1)), radius)
    jacobian = nc.bounds.enclose_differentials(graph, box, left=np.eye(INPUTS)).first
    row_sums = nc.trace(lambda entries: abs(entries).sum(0).max(), nc.f64[INPUTS, OUTPUTS])
    return float(nc.bounds.enclose(row_sums, jacobian).hi)  # so that even this sum rounds outward


def sampled(graph, radius, count=2000):
    points = center + radius * rng.choice([-1, 1], (count, INPUTS))
    _, columns = nc.compile(nc.jvp(graph))(
        points.repeat(INPUTS, 0), np.tile(np.eye(INPUTS), (count, 1))
    )
    return abs(columns).reshape(count, INPUTS, OUTPUTS).sum(1).max()


def main(path="lipschitz.png"):
    graph = nc.trace(network, nc.f64["N", INPUTS])
    rows = [(r, sampled(graph, r), certified(graph, r)) for r in np.geomspace(1e-4, 0.1, 10)]
    for radius, low, high in rows:
        print(f"radius {radius:.4f}: sampled {low:.3f}, certified {high:.3f}")

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    radii, low, high = zip(*rows, strict=True)
    axes.semilogx(radii, high, label="certified")
    axes.semilogx(radii, low, "o", label="largest sampled")
    axes.set(xlabel="radius of the input box", ylabel="Lipschitz constant")
    axes.legend()
    figure.savefig(path)
    return rows


if __name__ == "__main__":
    main()
