"""oneDNN through its C interface, with a prepared primitive and an output that is used again.

Point ONEDNN_LIBRARY at libdnnl.so, such as conda-forge's, if the loader would not find it.
"""

import ctypes
import ctypes.util
import functools
import os
from ctypes import byref, c_float, c_int64, c_size_t, c_void_p

import numpy as np

from cases import EPS

LIBRARY = os.environ.get("ONEDNN_LIBRARY") or ctypes.util.find_library("dnnl")
# Constants of dnnl_types.h.
CPU, IN_ORDER, TRAINING, INFERENCE, SWISH = 1, 1, 64, 96, 0x2C
STORED_STATISTICS, SCALE, SHIFT, RMS = 0x1, 0x2, 0x4, 0x20
TYPES = {"float16": 1, "bfloat16": 2, "float32": 3}
ARGUMENTS = {"x": 1, "y": 17, "mean": 49, "var": 50, "gamma": 51, "beta": 52}


class Argument(ctypes.Structure):
    _fields_ = [("index", ctypes.c_int), ("memory", c_void_p)]


@functools.cache
def library():
    return ctypes.CDLL(LIBRARY)


def create(name, *arguments):
    if status := getattr(library(), f"dnnl_{name}")(byref(made := c_void_p()), *arguments):
        raise NotImplementedError(f"dnnl_{name} gave status {status}")
    return made


def describe(x):
    dims, strides = ((c_int64 * 12)(*n) for n in (x.shape, [s // x.itemsize for s in x.strides]))
    return create("memory_desc_create_with_strides", x.ndim, dims, TYPES[x.dtype.name], strides)


def aligned(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)


def primitive_for(case, engine, arrays):
    """Its description. `arrays` gains any that it writes besides the result."""
    name, x, eps = case.name.partition(",")[0], describe(arrays["x"]), c_float(EPS)
    if name in ("layer", "rms"):
        flags = SCALE | (SHIFT if name == "layer" else RMS)
        kind, rest = "layer", (INFERENCE, x, x, None, eps, flags, None)
    elif name in ("group", "instance", "group + SiLU"):
        options, after = create("primitive_attr_create"), create("post_ops_create")
        if "SiLU" in name:
            library().dnnl_post_ops_append_eltwise(after, SWISH, c_float(1), c_float(0))
            library().dnnl_primitive_attr_set_post_ops(options, after)
        groups = c_int64(arrays["x"].shape[1] if name == "instance" else 32)
        kind, rest = "group", (INFERENCE, x, x, groups, eps, SCALE | SHIFT, options)
    elif name == "batch train":
        arrays |= {key: np.empty_like(arrays["gamma"]) for key in ("mean", "var")}
        kind, rest = "batch", (TRAINING, x, x, eps, SCALE | SHIFT, None)
    elif name == "batch eval":
        kind, rest = "batch", (INFERENCE, x, x, eps, SCALE | SHIFT | STORED_STATISTICS, None)
    else:
        raise NotImplementedError(f"oneDNN has no {name}")
    return create(f"{kind}_normalization_forward_primitive_desc_create", engine, *rest)


def prepared(case):
    """A call, or None where there is no library, or it has no primitive for the case."""
    if not LIBRARY or case.dtype not in TYPES:
        return None
    arrays = {k: x if k == "x" else x.astype(np.float32) for k, x in case.inputs().items()}
    arrays["y"] = y = aligned(case.shape, case.dtype)
    if "channels last" in case.name:
        arrays |= {key: np.moveaxis(arrays[key], -1, 1) for key in "xy"}
    engine = create("engine_create", CPU, c_size_t(0))
    try:
        primitive = create("primitive_create", primitive_for(case, engine, arrays))
    except NotImplementedError:
        return None
    arguments = (Argument * len(arrays))()
    for argument, (key, x) in zip(arguments, arrays.items(), strict=True):
        argument.index = ARGUMENTS[key]
        argument.memory = create("memory_create", describe(x), engine, c_void_p(x.ctypes.data))
    stream = create("stream_create", engine, IN_ORDER)
    execute = functools.partial(
        library().dnnl_primitive_execute, primitive, stream, len(arrays), arguments
    )

    def call(alive=arrays):
        assert not execute()
        return y

    return call
