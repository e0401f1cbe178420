"""Norms as users write them, from primitives. `xp` is numpy, jax.numpy or torch."""

EPS = 1e-5


def l1_layer(xp, x, gamma):
    centered = x - x.mean(-1, keepdims=True)
    return centered / (abs(centered).mean(-1, keepdims=True) + EPS) * gamma


def p_norm(xp, x, gamma):
    return x / ((abs(x) ** 1.5).mean(-1, keepdims=True) + EPS) ** (2 / 3) * gamma


def min_max(xp, x, gamma):
    lowest = xp.amin(x, -1, keepdims=True)
    return (x - lowest) / (xp.amax(x, -1, keepdims=True) - lowest + EPS) * gamma


def column_max(xp, x, gamma):
    return x / (xp.amax(abs(x), 0, keepdims=True) + EPS) * gamma


def log_softmax(xp, x, gamma):
    shifted = x - xp.amax(x, -1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True)) + gamma


def dynamic_tanh(xp, x, gamma):
    return xp.tanh(0.5 * x) * gamma


def filter_response(xp, x, gamma):
    y = x / xp.sqrt((x * x).mean((1, 2), keepdims=True) + EPS) * gamma
    return xp.where(y > 0, y, 0.1 * y)


def signed_root(xp, x, gamma):
    y = xp.sign(x) * xp.sqrt(abs(x) + EPS)
    return y / xp.sqrt((y * y).sum(-1, keepdims=True) + EPS) * gamma


SHAPES = {
    l1_layer: (700, 900),
    p_norm: (1500, 200),
    min_max: (9000, 45),
    column_max: (5000, 70),
    log_softmax: (30000, 10),
    dynamic_tanh: (600, 1100),
    filter_response: (6, 40, 40, 72),
    signed_root: (2500, 130),
}
