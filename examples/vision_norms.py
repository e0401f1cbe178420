"""Norms of convolutional networks."""

import numpy as np

import normc as nc


def group_norm_silu(x, gamma, beta, groups=32):
    """The first step of a diffusion U-Net's residual block."""
    h = nc.group_norm(x, groups, gamma, beta)
    return h * nc.sigmoid(h)


def channel_layer_norm(x, gamma, beta, eps=1e-6):
    """ConvNeXt's layer norm over the channels of [batch, channels, height, width]."""
    centered = x - x.mean(axis=1, keepdims=True)
    variance = np.mean(centered**2, axis=1, keepdims=True)
    return gamma[:, None, None] * centered / np.sqrt(variance + eps) + beta[:, None, None]


def global_response_norm(x, gamma, beta, eps=1e-6):
    """ConvNeXt V2's GRN on [batch, height, width, channels]."""
    response = np.linalg.norm(x, axis=(1, 2), keepdims=True)
    relative = response / (response.mean(axis=-1, keepdims=True) + eps)
    return gamma * (x * relative) + beta + x


def weight_norm(direction, length):
    """Give each filter of [out, in, height, width] its own length."""
    norm = np.sqrt(np.sum(direction**2, axis=(1, 2, 3), keepdims=True))
    return length[:, None, None, None] * direction / norm
