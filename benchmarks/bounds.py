"""How tight and how quick the bounds on LayerNorm are."""

import tracemalloc

import numpy as np
import torch

import normc as nc
from normc.bounds import Box
from normc.checking.timing import seconds_per_call

EPS = 1e-5
METHODS = ("tight", "intervals", "epsilon")


def differentials(x, a, b, c):
    """The value and both differentials at a point, for NumPy arrays or torch tensors."""

    def mean(values):
        return values.mean(-1, keepdims=True)

    z, a, b, c = (values - mean(values) for values in (x, a, b, c))
    r = (mean(z * z) + EPS) ** -0.5
    p, q, s = mean(z * a), mean(z * b), mean(z * c) + mean(a * b)
    second = r * c - r**3 * q * a - r**3 * p * b + (3 * r**5 * p * q - r**3 * s) * z
    return r * z, r * a - r**3 * p * z, second


def attained_width(center, radius, directions, part, columns, rng):
    """Climb and descend each chosen output by projected sign steps, from several starts."""
    rows, n = center.shape
    center, directions = (
        torch.tensor(center)[:, None],
        [torch.tensor(d)[:, None] for d in directions],
    )
    signs = torch.tensor([1.0, -1.0]).reshape(2, 1, 1, 1)
    starts = rng.uniform(-1, 1, (2, 3, rows, len(columns), n))
    starts[:, 0] = 0
    offset, best = torch.tensor(starts), torch.tensor(-np.inf)
    for step in [2.0] * 6 + list(np.geomspace(1, 0.01, 60)):
        offset.requires_grad_()
        outputs = differentials(center + radius * offset, *directions)[part]
        scores = signs * outputs[..., range(len(columns)), columns]
        best = torch.maximum(best, scores.detach().amax(1))
        (gradient,) = torch.autograd.grad(scores.sum(), offset)
        offset = (offset.detach() + step * gradient.sign()).clamp(-1, 1)
    return best.sum(0).numpy()


def tightness():
    print(f"| n | Radius | {' | '.join(METHODS)} |\n| ---: | ---: |{' --- |' * len(METHODS)}")
    for n, rows, count in (64, 8, 32), (768, 4, 24):
        for radius in 0.01, 0.1, 1:
            rng = np.random.default_rng(0)
            center, *directions = rng.standard_normal((4, rows, n))
            columns = rng.choice(n, count, replace=False).tolist()
            attained = [
                attained_width(center, radius, directions, part, columns, rng) for part in range(3)
            ]
            cells = []
            for method in METHODS:
                boxes = nc.bounds.layer_norm(Box.around(center, radius), *directions, method=method)
                ratios = (
                    np.median(box.width[:, columns] / width)
                    for box, width in zip(boxes, attained, strict=True)
                )
                cells.append(" / ".join(f"{r:.3f}" if r < 100 else f"{r:.0e}" for r in ratios))
            print(f"| {n} | {radius} | {' | '.join(cells)} |")


def cost():
    print("| Rows | n | Time, ms | Point evaluations | Scratch, MB |\n" + "| ---: " * 5 + "|")
    for rows, n in (64, 768), (1024, 768), (16, 4096), (4, 16384), (1, 65536):
        center, *directions = np.random.default_rng(0).standard_normal((4, rows, n))
        arguments = Box.around(center, 0.1), *directions
        point = seconds_per_call(differentials, center, *directions)
        seconds = seconds_per_call(nc.bounds.layer_norm, *arguments)
        tracemalloc.start()
        result = nc.bounds.layer_norm(*arguments)
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        del result
        figures = rows, n, seconds * 1e3, seconds / point, (peak - kept) / 1e6
        print(f"| {' | '.join(f'{figure:.0f}' for figure in figures)} |")


if __name__ == "__main__":
    tightness()
    print()
    cost()
