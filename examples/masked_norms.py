"""Norms that ignore padding. `where`, unlike multiplying by the mask, also keeps NaN out."""

import numpy as np


def _masked_standardize(x, mask, axis, eps):
    def average(values):
        count = np.sum(mask.astype(x.dtype), axis=axis, keepdims=True)
        return np.sum(values, axis=axis, keepdims=True) / np.maximum(count, 1)

    centered = np.where(mask, x - average(np.where(mask, x, 0)), 0)
    centered = np.where(mask, centered - average(centered), 0)  # removes the first mean's rounding
    return centered / np.sqrt(average(centered**2) + eps)


def masked_instance_norm(x, valid, eps=1e-5):
    """Normalize each channel of [batch, channels, time] over the steps where `valid` holds."""
    return _masked_standardize(x, valid[:, None, :], -1, eps)


def masked_batch_norm(x, valid, gamma, beta, eps=1e-5):
    """Batch norm of [batch, time, channels] over the valid steps. Padding comes out as zero."""
    mask = valid[:, :, None]
    return np.where(mask, _masked_standardize(x, mask, (0, 1), eps) * gamma + beta, 0)
