"""Train a small NumPy network that has a norm of our own, with no backward pass for the norm."""

import numpy as np

import normc as nc

WIDTH = 32


def mean_absolute_norm(x, gain):
    """Like layer norm, but the spread is the mean absolute deviation."""
    centered = x - x.mean(-1, keepdims=True)
    return np.tanh(centered / (abs(centered).mean(-1, keepdims=True) + 1e-3) * gain)


def main(steps=300, rate=0.05):
    graph = nc.trace(mean_absolute_norm, nc.f32["N", WIDTH], nc.f32[WIDTH])
    forward, backward = nc.compile(graph), nc.compile(nc.vjp(graph))

    rng = np.random.default_rng(0)
    points = rng.standard_normal((256, 2), np.float32)
    labels = np.sign(points[:, :1] * points[:, 1:])
    features = np.hstack([points, np.ones_like(labels)])
    first = rng.standard_normal((3, WIDTH), np.float32)
    gain, second = np.ones(WIDTH, np.float32), np.zeros((WIDTH, 1), np.float32)

    losses = []
    for _ in range(steps):
        hidden = features @ first
        normed = forward(hidden, gain)
        error = normed @ second - labels
        losses.append(float(np.mean(error**2)))

        grad_prediction = 2 * error / len(error)
        grad_hidden, grad_gain = backward(hidden, gain, grad_prediction @ second.T)
        second -= rate * normed.T @ grad_prediction
        first -= rate * features.T @ grad_hidden
        gain -= rate * grad_gain
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} after {steps} steps")
    return losses


if __name__ == "__main__":
    main()
