"""Boxes that provably contain a program's real value, and its first two differentials."""

from normc.bounds import epsilon
from normc.bounds.box import Box, Enclosure
from normc.bounds.graphs import enclose, enclose_differentials
from normc.bounds.norms import (
    batch_norm,
    group_norm,
    instance_norm,
    l2_normalize,
    layer_norm,
    rms_norm,
)

__all__ = [
    "Box",
    "Enclosure",
    "batch_norm",
    "enclose",
    "enclose_differentials",
    "epsilon",
    "group_norm",
    "instance_norm",
    "l2_normalize",
    "layer_norm",
    "rms_norm",
]
