"""Norms of language and diffusion transformers. Each is plain NumPy, ready for `nc.jit`."""

import numpy as np

import normc as nc


def llama_rms_norm(x, weight, eps=1e-6):
    """Llama rounds to the input's type before it applies the weight."""
    wide = x.astype(np.float32)
    normed = wide / np.sqrt(np.mean(wide**2, axis=-1, keepdims=True) + eps)
    return weight * normed.astype(x.dtype)


def gemma_rms_norm(x, weight, eps=1e-6):
    """Gemma stores the weight minus one, and rounds only after applying it."""
    wide = x.astype(np.float32)
    normed = wide / np.sqrt(np.mean(wide**2, axis=-1, keepdims=True) + eps)
    return (normed * (1 + weight.astype(np.float32))).astype(x.dtype)


def add_rms_norm(x, residual, gamma, eps=1e-6):
    """The residual stream and its norm, in one sweep over memory."""
    h = x + residual
    return h, h / np.sqrt(np.mean(h * h, axis=-1, keepdims=True) + eps) * gamma


def qk_norm(q, k, q_gamma, k_gamma, eps=1e-6):
    """RMS norm of each head of queries and keys [batch, tokens, heads * head size]."""

    def per_head(x, gamma):
        heads = x.reshape(*x.shape[:-1], x.shape[-1] // gamma.shape[0], gamma.shape[0])
        return nc.rms_norm(heads, gamma, eps=eps).reshape(x.shape)

    return per_head(q, q_gamma), per_head(k, k_gamma)


def ada_layer_norm(x, scale, shift, eps=1e-6):
    """adaLN: x is [batch, tokens, width], and each sample has its own scale and shift."""
    return nc.layer_norm(x, eps=eps) * (1 + scale[:, None]) + shift[:, None]
